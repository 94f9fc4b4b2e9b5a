// The I/O that the reducer's control logic needs, which the runtime and the simulator each implement. None of
// these functions may call back into the Registry.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "common/base/log_level.hpp"
#include "proto/messages.hpp"
#include "server/core/budget.hpp"

namespace allsum::server {

class JobStats;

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
  // Makes a job's lanes, and returns the id, never 0, by which workers attach to them.
  virtual uint64_t open_session(const Grant& grant, const std::shared_ptr<JobStats>& stats) = 0;
  // Makes the lanes that the grant has gained since.
  virtual void widen_session(uint64_t session, const Grant& grant) = 0;
  // Frees the lanes but leaves their connections for the workers to close: a worker that saw them end before
  // it heard of the new view would blame this reducer.
  virtual void retire_session(uint64_t session) = 0;
  // How many lane connections have attached to the session.
  virtual uint32_t attached(uint64_t session) const = 0;
  // The ranks that have not sent `chunk` to its lane, if another rank has. The answer may date from the
  // previous call of this function.
  virtual proto::Ranks awaited(uint64_t session, uint64_t chunk) = 0;
  // See Report.
  virtual uint32_t cpu_ns_per_mib() const { return 0; }
  virtual void log(LogLevel level, const std::string& line) = 0;
};

}  // namespace allsum::server
