#pragma once

#include <optional>
#include <string>

#include "common/base/time.hpp"
#include "proto/messages.hpp"

namespace allsum::client {

// What a rank knows of one reducer and its control connection to it.
struct ReducerPeer {
  enum class State { kDown, kDialling, kUp };

  bool is_up() const { return state == State::kUp; }
  std::string why_lost() const { return last_error.empty() ? "another rank has lost it" : last_error; }

  proto::ReducerId id = 0;
  State state = State::kDown;
  bool colocated = false;                    // it is on this rank's host
  Time last_heard{};                         // its last message, or the dial's last step
  Time hears_us_at{};                        // its last report that did not list this rank as silent
  std::string last_error = "no answer yet";  // why this rank lost it; empty if it has worked since
  bool has_refused = false;                  // `last_error` is a refusal, not a network error
  bool is_parked = false;                    // an earlier connection to it is still open
  bool drops_data = false;           // it is about to go out because heartbeats pass and chunks do not
  bool is_warning_deferred = false;  // it is out of use, and no warning has said so

  std::optional<proto::Start> start;    // for the current view
  std::optional<proto::Report> report;  // the latest on this connection
  uint64_t session = 0;                 // that its lanes belong to
  uint16_t lanes = 0;                   // dialled or open
  size_t unopened_lanes = 0;
  Duration round_trip{};  // without queueing
  Time attached_at{};     // when it last reported more lanes, from any rank
  proto::Ranks stalled;   // the ranks that it last reported as stalled, until the whole job makes progress
};

}  // namespace allsum::client
