// What no reducer sees of the ranks that combine on a host: which of them the others wait for, and whose
// input holds NaN or Inf. It goes into the process's observations.
#pragma once

#include <span>

#include "client/lib/combine/team.hpp"

namespace allsum::client {

// Before this rank announces that call.
void observe_arrival(const Team& team, uint64_t call);
// On a carrier. `inputs` are by local rank.
void observe_fold(const Team& team, const proto::Call& call, std::span<const std::byte* const> inputs,
                  const std::byte* result, size_t bytes);
// Takes note of what carriers have found in this rank's input.
void collect_observations(const Team& team);

// While one exists, the process is known to be in a call within its host.
struct CallOnHost {
  CallOnHost();
  CallOnHost(const CallOnHost&) = delete;
  CallOnHost& operator=(const CallOnHost&) = delete;
  ~CallOnHost();
};

}  // namespace allsum::client
