#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "common/base/log_level.hpp"
#include "proto/messages.hpp"

namespace allsum::client {

struct LaneSpec {
  size_t reducer;
  proto::Attach attach;
};

// The I/O that Membership asks for, implemented by the runtime and by the simulator. None of these may call
// back into Membership. Reducers are numbered by their place in the pool.
class ControlIo {
 public:
  virtual ~ControlIo() = default;

  // Opens a control connection. Leads to on_connected or on_disconnected, unless hung up on first.
  virtual void dial(size_t reducer) = 0;
  virtual void hang_up(size_t reducer) = 0;
  // Stops using a control connection but leaves it open until close_parked(). The reducer takes a closed
  // connection for a dead process, and the next dial may take long.
  virtual void park(size_t reducer) = 0;
  virtual void close_parked(size_t reducer) = 0;
  virtual void send(size_t reducer, const proto::Message& message) = 0;

  // Each lane leads to on_lane_open or on_lane_lost, unless it is closed first, and the last one to
  // on_lanes_open. A lane's number is its index in `lanes`.
  virtual void open_lanes(std::span<const LaneSpec> lanes) = 0;
  // On return the CallQueue knows of every answer that was stored, and no lane touches a buffer again.
  virtual void close_lanes() = 0;
  // Waits for closed lanes' zero-copy packets to leave this host. They point into users' buffers, so what a
  // user wrote there after a failure would be summed for the other ranks.
  virtual void await_buffers() {}

  virtual void log(LogLevel level, const std::string& line) = 0;
};

}  // namespace allsum::client
