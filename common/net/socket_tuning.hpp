// Zero-copy sends and busy polling, which Fast Socket and a worker's lanes both use where the card allows.
#pragma once

#include <sys/ioctl.h>

#include <cstddef>
#include <cstdint>

#include "common/config/settings.hpp"
#include "common/net/fd.hpp"

namespace allsum::net {

struct SocketTuning {
  size_t zero_copy_bytes = 0;  // the smallest send that is worth pinning its pages for; 0 is off
  uint32_t busy_poll_microseconds = 0;
};

// Throws std::invalid_argument, naming the variable.
inline SocketTuning socket_tuning_from_environment() {
  return {config::kSettings.net_zero_copy_bytes.read(), config::kSettings.net_busy_poll.read()};
}

// Lets epoll_wait poll the card's queue for that long before it sleeps; this costs nothing on sockets with no
// card. Returns false before Linux 6.9, where only the net.core.busy_poll sysctl can do this.
inline bool poll_before_sleeping(const Fd& epoll, uint32_t microseconds) {
  // EPIOCSPARAMS, which the headers of the systems that we build on do not have yet.
  struct Parameters {
    uint32_t microseconds;
    uint32_t rest;  // zeros ask for the default budget, and leave the card's interrupts alone
  };
  const Parameters parameters{microseconds, 0};
  return ioctl(epoll.get(), _IOW(0x8A, 1, Parameters), &parameters) == 0;
}

}  // namespace allsum::net
