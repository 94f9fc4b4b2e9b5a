#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "common/base/log_level.hpp"
#include "proto/messages.hpp"

namespace allsum::client {

// The I/O that Membership asks for, implemented by the runtime and by the simulator. None of these may call
// back into Membership. Reducers are numbered by their slots in the PoolDirectory.
class ControlIo {
 public:
  virtual ~ControlIo() = default;

  // Leads to on_addresses. An answer that is up to `max_age` old will do.
  virtual void look_up(size_t source, const std::string& name, Duration max_age) = 0;
  // Opens a control connection, with `secret` in front of the token. Leads to on_connected or
  // on_disconnected, unless hung up on first.
  virtual void dial(size_t reducer, const std::string& address, const std::string& secret) = 0;
  virtual void hang_up(size_t reducer) = 0;
  // Stops using a control connection but leaves it open until close_parked(). The reducer takes a closed
  // connection for a dead process, and the next dial may take long.
  virtual void park(size_t reducer) = 0;
  virtual void close_parked(size_t reducer) = 0;
  virtual void send(size_t reducer, const proto::Message& message) = 0;

  // Sets descriptors aside for `least` lanes a reducer, and for up to `wanted` if the process can spare them.
  // Gives the number that is now set aside.
  virtual size_t claim_lanes(size_t /*least*/, size_t wanted) { return wanted; }
  // Leads to on_lane_open and later perhaps on_lane_lost, or to that alone, unless the lane is closed first.
  virtual void open_lane(size_t reducer, const proto::Attach& attach) = 0;
  // Closes the lanes to reducers in `closing`, and has the others send a fence. On return the CallQueue knows
  // of every answer that was stored, and no lane stores another before it has new tasks.
  virtual void reset_lanes(const std::vector<bool>& closing) = 0;
  // Whether closed lanes' zero-copy packets have left this host. They point into users' buffers, so what a
  // user wrote there after a failure would be sent.
  virtual bool are_buffers_free() { return true; }

  virtual void log(LogLevel level, const std::string& line) = 0;
};

}  // namespace allsum::client
