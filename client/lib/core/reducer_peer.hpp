#pragma once

#include <deque>
#include <optional>
#include <string>

#include "client/lib/core/counters.hpp"
#include "common/base/time.hpp"
#include "proto/messages.hpp"

namespace allsum::client {

// A slot of the PoolDirectory: an address, a rank's control connection to it, and what it knows of the
// reducer there.
struct ReducerPeer {
  enum class State { kDown, kDialling, kUp };

  // See PoolConnections.
  struct FailureHistory {
    Time dial_at{};
    Duration redial_delay{};
    Time toggled_at{};
    Duration probation{};  // counted from `toggled_at`
    bool has_been_out = false;
    int bad_checksums = 0;  // in a row, each within the silence limit of the one before
    Time bad_checksum_at{};
  };

  bool is_up() const { return state == State::kUp; }
  bool is_own() const { return !secret.empty(); }
  bool has_all_ranks() const { return report && report->absent.empty(); }
  std::string why_lost() const { return last_error.empty() ? "another rank has lost it" : last_error; }

  size_t source = 0;
  std::string name;     // for people
  std::string address;  // numeric; empty while the slot is free
  std::string secret;   // if it is a worker's own
  CommCounters::PerReducer* counters = nullptr;

  proto::ReducerId id = 0;    // of the reducer that last answered here; no two slots have the same
  bool is_duplicate = false;  // that reducer has another slot
  bool is_listed = false;     // users see it as one of the pool
  bool has_had_all_ranks = false;
  bool has_been_used = false;

  State state = State::kDown;
  bool colocated = false;                    // it is on this rank's host
  Time last_heard{};                         // its last message, or the dial's last step
  Time hears_us_at{};                        // its last report that did not list this rank as silent
  std::string last_error = "no answer yet";  // why this rank lost it; empty if it has worked since
  bool has_failed = false;                   // a dial or a connection, since the last report
  bool has_refused = false;                  // `last_error` is a refusal, not a network error
  bool is_parked = false;                    // an earlier connection to it is still open
  Time barred_until{};                       // since heartbeats passed and chunks did not
  bool is_warning_deferred = false;          // it is out of use, and no warning has said so
  FailureHistory history;

  std::optional<proto::Start> start;    // for the current view
  std::optional<proto::Report> report;  // the latest on this connection
  uint64_t session = 0;                 // that its lanes belong to
  uint16_t lanes = 0;                   // dialled or open
  size_t unopened_lanes = 0;
  Duration round_trip{};  // without queueing
  Time attached_at{};     // when it last reported more lanes, from any rank
  proto::Ranks stalled;   // the ranks that it last reported as stalled, until the whole job makes progress
};

// By slot. It only grows, and references stay valid.
using ReducerPeers = std::deque<ReducerPeer>;

}  // namespace allsum::client
