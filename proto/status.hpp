#pragma once

#include <cstdint>
#include <string>

namespace allsum::proto {

// The numbers of the public allsum_status.
enum class Status : uint8_t {
  kOk,
  kInProgress,
  kInvalidArgument,
  kRefused,
  kMismatch,
  kPeerLost,
  kPoolLost,
  kTimedOut,
  kAborted,
  kSystemError
};

// Whether a communicator can end with it. A peer's status is checked, so that it cannot turn a failure into
// success.
constexpr bool is_fatal(Status status) {
  return status >= Status::kRefused && status <= Status::kSystemError;
}

struct Failure {
  Status status = Status::kOk;
  std::string text;
  bool is_damage = false;  // bytes changed on the way, so sending them again may well succeed
};

}  // namespace allsum::proto
