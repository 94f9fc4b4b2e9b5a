#pragma once

#include <deque>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "client/lib/core/membership.hpp"
#include "client/lib/runtime/lane_claim.hpp"
#include "client/lib/runtime/lane_group.hpp"
#include "client/lib/runtime/runtime_settings.hpp"
#include "common/base/thread_checker.hpp"
#include "common/net/dial.hpp"
#include "common/net/lookup.hpp"

namespace allsum::client {

// Membership's ControlIo on real sockets: the control connections, and lanes until they go to their I/O
// threads. It belongs to the control thread.
class SocketControlIo final : public ControlIo {
 public:
  SocketControlIo(const RuntimeSettings& settings, const CallQueue& call_queue,
                  std::deque<LaneGroup>& lane_groups)
      : settings_(settings), call_queue_(call_queue), lane_groups_(lane_groups) {}

  // Appends the sockets to poll, and takes the outcome from the start of `entries`.
  void watch(std::vector<pollfd>& entries);
  void note_ready(std::span<const pollfd> entries);
  // Whether there is work that no socket will announce.
  bool needs_polling() const;
  // Passes the events of the ready sockets to `membership`.
  void deliver(Membership& membership);
  // Closes the control connections, after a moment for the Leave to reach the reducers: closing a socket with
  // unread bytes resets it. To be called until it is true.
  bool flush_and_close();

  void look_up(size_t source, const std::string& name, Duration max_age) override;
  void dial(size_t reducer, const std::string& address, const std::string& secret) override;
  void hang_up(size_t reducer) override { slot(reducer).control = {}; }
  void park(size_t reducer) override;
  void close_parked(size_t reducer) override { slot(reducer).parked.clear(); }
  void send(size_t reducer, const proto::Message& message) override;
  size_t claim_lanes(size_t least, size_t wanted) override;
  void open_lane(size_t reducer, const proto::Attach& attach) override;
  void reset_lanes(const std::vector<bool>& closing) override;
  bool are_buffers_free() override;
  void log(LogLevel level, const std::string& line) override;

 private:
  struct DialledConnection {
    std::optional<net::Dial> dial;
    std::optional<net::Channel> channel;
    proto::ReducerId id = 0;  // of the reducer that the channel leads to
    bool is_ready = false;

    pollfd poll_entry() const;
    // True at the moment that the dial turns into a channel.
    bool advance_dial();
  };
  struct OpeningLane : DialledConnection {
    size_t reducer = 0;
    proto::Attach attach;
  };

  struct Slot {
    net::Address address;
    net::Credentials credentials;
    DialledConnection control;
    std::vector<net::Channel> parked;
  };

  Slot& slot(size_t reducer);
  void deliver_lookups(Membership& membership);
  void deliver_control(Membership& membership, size_t reducer);
  void deliver_lanes(Membership& membership);
  Duration round_trip(size_t reducer) const;

  const RuntimeSettings& settings_;
  const CallQueue& call_queue_;
  std::deque<LaneGroup>& lane_groups_;
  std::map<size_t, net::Lookup> lookups_;  // by source
  std::deque<Slot> slots_;
  LaneClaim lane_claim_;
  std::list<OpeningLane> lanes_;
  std::vector<DialledConnection*> watched_;
  std::optional<Time> flush_deadline_;
  ThreadChecker control_thread_;
};

}  // namespace allsum::client
