// The kernel's shortcuts that both Fast Socket and a worker's lanes take where a network card offers them.
#pragma once

#include <cstddef>

#include "common/net/fd.hpp"

namespace allsum::net {

struct SocketTuning {
  size_t zero_copy_bytes = 32 << 10;  // the smallest send that is worth pinning; 0 is off
  int busy_poll_microseconds = 50;
};

// Throws std::invalid_argument, naming the variable.
SocketTuning socket_tuning_from_environment();

// Lets epoll_wait poll the card's queue for that long before it sleeps. Sockets with no card behind them cost
// nothing. False before Linux 6.9, where only the net.core.busy_poll setting does this.
bool poll_before_sleeping(const Fd& epoll, int microseconds);

}  // namespace allsum::net
