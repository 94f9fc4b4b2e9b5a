// How often each path was taken. A batch of runs that never takes one has not tested it, and fails.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace allsum::sim {

enum Path : size_t {
  kFaults,
  kFaultsInRecovery,
  kFaultsInClose,
  kFailovers,
  kRejoins,
  kStalledLanes,
  kBadChecksums,
  kStoppedRanks,
  kSilentHosts,
  kWeightsChanged,
  kSlowReducers,
  kReplaysUnderNewShares,
  kChunksReplayed,
  kReplaysAfterReturn,
  kWholeWindowsReplayed,
  kPartialChunksDropped,
  kZeroBytesSkipped,
  kFullReducerBuffers,
  kDriftingReplays,
  kErrorsNamed,
  kPaths
};

inline constexpr std::array<std::string_view, kPaths> kPathNames = {
    "faults",
    "faults during a recovery",
    "faults during a close",
    "reducers taken out",
    "reducers taken back",
    "stalled lanes given up",
    "bad checksums",
    "stopped ranks named",
    "silent hosts named",
    "changes of shares",
    "reducers measured as slow",
    "chunks replayed under changed shares",
    "chunks replayed",
    "replays for a call that had returned",
    "replays of a whole window",
    "partial chunks dropped",
    "zero bytes skipped",
    "reads held back by a full buffer",
    "chunks replayed under drifting arithmetic",
    "errors that named their cause"};

using Coverage = std::array<uint64_t, kPaths>;

// A broken promise. It ends the run.
struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace allsum::sim
