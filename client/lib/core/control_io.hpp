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

// What Membership needs from the world: from the runtime, or from the simulator. None of these may call back
// into it. Reducers are numbered by their place in the pool.
class ControlIo {
 public:
  virtual ~ControlIo() = default;

  // Opens a control connection. Leads to on_connected or on_disconnected, unless hung up on first.
  virtual void dial(size_t reducer) = 0;
  virtual void hang_up(size_t reducer) = 0;
  // Stops using a control connection and leaves it open, until close_parked(). While it is, the reducer can
  // tell that this process has not ended, however long the next dial takes.
  virtual void park(size_t reducer) = 0;
  virtual void close_parked(size_t reducer) = 0;
  virtual void send(size_t reducer, const proto::Message& message) = 0;

  // Each leads to on_lane_open or on_lane_lost, unless they are closed first, and the last to on_lanes_open.
  // A lane's number is its place here.
  virtual void open_lanes(std::span<const LaneSpec> lanes) = 0;
  // On return every answer that was put in place is in the ledger, and no lane touches a buffer again.
  virtual void close_lanes() = 0;
  // Packets of closed lanes may still be sent straight from users' buffers. What a user wrote there after a
  // failure would be summed for the other ranks, so this waits until they have gone.
  virtual void await_buffers() {}

  virtual void log(LogLevel level, const std::string& line) = 0;
};

}  // namespace allsum::client
