// NCCL's own functions, behind the ones of the same names that this library exports.
#pragma once

#include <cstddef>

namespace allsum::nccl::split {

using Comm = struct ncclComm*;
using Status = int;
constexpr Status kSuccess = 0, kSystemError = 2, kInProgress = 7;
constexpr int kNoColour = -1;

constexpr bool has_failed(Status status) { return status != kSuccess && status != kInProgress; }

struct RealNccl {
  Status (*split)(Comm parent, int colour, int key, Comm* child, void* config);
  Status (*group_start)();
  Status (*group_end)();
  Status (*group_simulate_end)(void* estimate);
  Status (*get_async_error)(Comm comm, Status* state);
  Status (*abort)(Comm comm);
  Status (*destroy)(Comm comm);
  Status (*count)(Comm comm, int* ranks);
};

// Null while the process has no NCCL.
const RealNccl* real_nccl();

// The first definition of `name` in the libraries that were loaded after this one, or null.
void* find_later(const char* name);

}  // namespace allsum::nccl::split
