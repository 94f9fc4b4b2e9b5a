#include "common/net/socket_tuning.hpp"

#include <sys/ioctl.h>

#include "common/config/settings.hpp"

namespace allsum::net {

SocketTuning socket_tuning_from_environment() {
  return {config::kSettings.net_zero_copy_bytes.read(), config::kSettings.net_busy_poll.read()};
}

bool poll_before_sleeping(const Fd& epoll, uint32_t microseconds) {
  // EPIOCSPARAMS, which the headers of the systems that we build on do not have yet.
  struct Parameters {
    uint32_t microseconds;
    uint32_t rest;  // zeros ask for the default budget, and leave the card's interrupts alone
  };
  const Parameters parameters{microseconds, 0};
  return ioctl(epoll.get(), _IOW(0x8A, 1, Parameters), &parameters) == 0;
}

}  // namespace allsum::net
