// NCCL opens a connection to a peer for each channel. Dozens of flows on one path only queue and time out, so
// the connections that are sending to one host share the flows that two would have.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <string>

#include "common/config/per_process.hpp"

namespace allsum::nccl {

class FlowShare {
 public:
  explicit FlowShare(const std::string& host) : busy_connections_((*busy_by_host.lock())[host]) {}
  FlowShare(const FlowShare&) = delete;
  FlowShare& operator=(const FlowShare&) = delete;
  ~FlowShare() {
    if (messages_ != 0) --busy_connections_;
  }

  // For NCCL's thread.
  void begin_message() {
    if (messages_++ == 0) ++busy_connections_;
  }
  void end_message() {
    if (--messages_ == 0) --busy_connections_;
  }

  // How many of its `flows` this connection should use now.
  size_t of(size_t flows) const {
    return std::max<size_t>(2 * flows / std::max<size_t>(busy_connections_, 2), 1);
  }

 private:
  static constinit inline config::PerProcess<std::map<std::string, std::atomic<size_t>>> busy_by_host;

  std::atomic<size_t>& busy_connections_;
  size_t messages_ = 0;
};

}  // namespace allsum::nccl
