// How `allsum run` learns whether its program used the pool. It names a socket in ALLSUM_RUN_SOCKET, and each
// process that does sends one datagram there.
#pragma once

#include <optional>
#include <string>

#include "common/net/fd.hpp"

namespace allsum::host {

// Cheap after the first call, and does nothing outside `allsum run`.
void report_pool_use();

class PoolUseWatch {
 public:
  PoolUseWatch();

  // The value for ALLSUM_RUN_SOCKET; nothing if the kernel gave no socket.
  const std::optional<std::string>& name() const { return name_; }
  bool is_surely_unused() const;

 private:
  net::Fd socket_;
  std::optional<std::string> name_;
};

}  // namespace allsum::host
