// What the reducer's control logic needs from the world: from the runtime, or from the simulator.
// None of these may call back into the Registry.
#pragma once

#include <cstdint>
#include <string>

#include "common/base/log_level.hpp"
#include "proto/messages.hpp"
#include "server/core/budget.hpp"

namespace allsum::server {

// A worker's control connection.
class Peer {
 public:
  virtual ~Peer() = default;
  virtual void send(const proto::Message& message) = 0;
  // Ends the connection once what was sent has gone. Whatever else comes from it is ignored.
  virtual void hang_up() = 0;
  virtual std::string address() const = 0;
  virtual bool encrypted() const = 0;
  // Whether the worker's host acknowledges what is sent, as it does for a stopped process. Once the
  // connection has ended: whether that host ended it.
  virtual bool host_answers() const = 0;
};

class ControlIo {
 public:
  virtual ~ControlIo() = default;
  // Makes a job's lanes for one view, and returns the id, never 0, by which workers attach to them.
  virtual uint64_t open_session(const Grant& grant) = 0;
  // Frees the lanes but leaves their connections for the workers to close: a worker that saw them end before
  // it heard of the new view would blame this reducer.
  virtual void retire_session(uint64_t session) = 0;
  // The lane connections that a session has got so far.
  virtual uint32_t attached(uint64_t session) const = 0;
  // The ranks from which its lane lacks `chunk`, if another rank's has come. The answer may be one call old.
  virtual proto::Ranks awaited(uint64_t session, uint64_t chunk) = 0;
  virtual void log(LogLevel level, const std::string& line) = 0;
};

}  // namespace allsum::server
