// How often each path was taken. A batch of runs that never takes one has not tested it, and fails.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace allsum::sim {

inline constexpr auto kPathNames =
    std::to_array<std::string_view>({"faults",
                                     "faults during a recovery",
                                     "faults during a close",
                                     "reducers taken out",
                                     "reducers taken back",
                                     "reducers found by a later lookup",
                                     "second addresses of a reducer",
                                     "own reducers announced",
                                     "views of own reducers alone",
                                     "views compacted",
                                     "stalled lanes given up",
                                     "bad checksums",
                                     "stopped ranks named",
                                     "silent hosts named",
                                     "changes of weights",
                                     "windows grown",
                                     "calls cut anew",
                                     "lanes added",
                                     "lanes drained",
                                     "packets lost",
                                     "chunks kept in the user's buffer",
                                     "reducers measured as slow",
                                     "chunks replayed under changed weights",
                                     "chunks replayed",
                                     "replays for a call that had returned",
                                     "replays of a whole window",
                                     "partial chunks dropped",
                                     "zero bytes skipped",
                                     "reads held back by a full buffer",
                                     "chunks replayed under drifting arithmetic",
                                     "errors that named their cause",
                                     "chunks passed on by a survivor",
                                     "ranks lost while others settle",
                                     "shrinks",
                                     "calls that not all survivors held",
                                     "ranks that left",
                                     "ranks that joined",
                                     "generations abandoned",
                                     "invitations that came to nothing",
                                     "ranks that could not go on"});

using Coverage = std::array<uint64_t, kPathNames.size()>;

// The index into a Coverage. A name that is not on the list does not compile.
consteval size_t path(std::string_view name) {
  size_t index = 0;
  while (kPathNames.at(index) != name) ++index;
  return index;
}

// Something that the protocol must never do. It ends the run.
struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace allsum::sim
