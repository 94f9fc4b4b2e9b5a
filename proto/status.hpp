#pragma once

#include <cstdint>
#include <string>

#include "proto/ranks.hpp"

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

// Whether a communicator can end with this status. A peer's is checked, so that it cannot hide a failure.
constexpr bool is_fatal(Status status) {
  return status >= Status::kRefused && status <= Status::kSystemError;
}

// Whether the cause lies with the rank that has this status. To the others that rank is then lost.
constexpr bool is_local(Status status) {
  return status == Status::kAborted || status == Status::kSystemError;
}

inline constexpr uint16_t kNoReducer = UINT16_MAX;

// `text` is for people. Code reads only the other fields, which allsum_comm_failure passes on to users.
struct Failure {
  Status status = Status::kOk;
  std::string text;
  bool is_damage = false;         // bytes changed on the way, so sending them again may well succeed
  Ranks ranks;                    // those to blame
  uint16_t reducer = kNoReducer;  // the place in ALLSUM_SERVERS of the one that refused or failed
  uint64_t call = 0;              // the number of the call that timed out or that the ranks disagree on
  bool is_close = false;          // another rank has closed as it should, and this one needed it for more
};

}  // namespace allsum::proto
