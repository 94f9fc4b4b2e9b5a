#pragma once

#include <optional>
#include <string>

#include "common/base/time.hpp"
#include "proto/messages.hpp"

namespace allsum::client {

// What a rank knows of one reducer and its control connection to it.
struct ReducerPeer {
  enum class State { kDown, kDialling, kUp };

  State state = State::kDown;
  bool colocated = false;  // it is on this rank's host
  Time last_heard{};       // or when the dial last made a step
  Time hears_us_at{};      // when it last said that it hears this rank
  Time dial_at{};
  Duration redial_delay{};
  std::string last_error = "no answer yet";  // why it was last lost or could not be reached
  bool has_refused = false;                  // that trouble is its own verdict
  bool is_parked = false;                    // an earlier connection to it is still open

  std::optional<proto::Start> start;    // for the current view
  std::optional<proto::Report> report;  // the latest on this connection
  size_t unopened_lanes = 0;
  Time attached_at{};    // when it last reported more lanes, from any rank
  proto::Ranks stalled;  // those that it last reported so, until the whole job moves on

  // A reducer that fails again soon after it came back must wait twice as long the next time.
  Time toggled_at{};  // when it last went out of use or came back
  Duration probation{};
  bool has_been_out = false;
  bool is_warning_deferred = false;  // no warning has said so
  bool drops_data = false;           // why it is about to go out: heartbeats pass, and lanes do not

  int bad_checksums = 0;  // in a row, each within the silence limit of the one before
  Time bad_checksum_at{};
};

}  // namespace allsum::client
