// Zero-copy sends and busy polling, which Fast Socket and a worker's lanes both use where the card allows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/net/fd.hpp"

namespace allsum::net {

struct SocketTuning {
  size_t zero_copy_bytes = 0;  // the smallest send that is worth pinning its pages for; 0 is off
  uint32_t busy_poll_microseconds = 0;
};

// Throws std::invalid_argument, naming the variable.
SocketTuning socket_tuning_from_environment();

// Lets epoll_wait poll the card's queue for that long before it sleeps; this costs nothing on sockets with no
// card. Returns false before Linux 6.9, where only the net.core.busy_poll sysctl can do this.
bool poll_before_sleeping(const Fd& epoll, uint32_t microseconds);

}  // namespace allsum::net
