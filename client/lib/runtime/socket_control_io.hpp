#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "client/lib/core/membership.hpp"
#include "client/lib/runtime/io_thread.hpp"
#include "client/lib/runtime/runtime_settings.hpp"
#include "common/base/thread_checker.hpp"
#include "common/net/dial.hpp"

namespace allsum::client {

// Membership's ControlIo on real sockets: the control connections, and lanes until they go to their I/O
// threads. It belongs to the control thread.
class SocketControlIo final : public ControlIo {
 public:
  SocketControlIo(const RuntimeSettings& settings, std::span<const std::unique_ptr<IoThread>> io_threads);

  // Sleeps until a socket or `doorbell` is ready, or `limit` has passed.
  void wait(const Doorbell& doorbell, Duration limit);
  // Passes the events of the ready sockets to `membership`.
  void deliver(Membership& membership);
  // Closes the control connections, after a moment for the Leave to reach the reducers: closing a socket with
  // unread bytes resets it.
  void flush_and_close();

  void dial(size_t reducer) override;
  void hang_up(size_t reducer) override;
  void park(size_t reducer) override;
  void close_parked(size_t reducer) override { parked_[reducer].clear(); }
  void send(size_t reducer, const proto::Message& message) override;
  void open_lanes(std::span<const LaneSpec> lanes) override;
  void close_lanes() override;
  void await_buffers() override;
  void log(LogLevel level, const std::string& line) override;

 private:
  struct DialledConnection {
    std::optional<net::Dial> dial;
    std::optional<net::Channel> channel;
    net::Address address;  // that the channel leads to
    bool is_ready = false;

    pollfd poll_entry() const;
    // True at the moment that the dial turns into a channel.
    bool advance_dial();
  };
  struct OpeningLane : DialledConnection {
    LaneSpec spec{};
    bool is_open = false;
  };

  void deliver_control(Membership& membership, size_t reducer);
  void deliver_lanes(Membership& membership);
  Duration round_trip() const;

  const RuntimeSettings& settings_;
  std::span<const std::unique_ptr<IoThread>> io_threads_;
  std::vector<DialledConnection> controls_;
  std::vector<std::vector<net::Channel>> parked_;
  std::vector<net::Dial::RetryState> retry_states_;
  std::vector<OpeningLane> lanes_;
  ThreadChecker control_thread_;
};

}  // namespace allsum::client
