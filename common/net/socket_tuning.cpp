#include "common/net/socket_tuning.hpp"

#include <sys/ioctl.h>

#include <cstdint>

#include "common/config/environment.hpp"
#include "common/config/values.hpp"

namespace allsum::net {

SocketTuning socket_tuning_from_environment() {
  SocketTuning socket_tuning;
  if (const auto text = config::variable("ALLSUM_NET_ZERO_COPY_BYTES"))
    socket_tuning.zero_copy_bytes = config::parse_bytes("ALLSUM_NET_ZERO_COPY_BYTES", *text);
  if (const auto text = config::variable("ALLSUM_NET_BUSY_POLL")) {
    socket_tuning.busy_poll_microseconds =
        static_cast<int>(config::parse_integer("ALLSUM_NET_BUSY_POLL", *text, 0, 1'000'000));
  }
  return socket_tuning;
}

bool poll_before_sleeping(const Fd& epoll, int microseconds) {
  // EPIOCSPARAMS, which the headers of the systems that we build on do not have yet.
  struct Parameters {
    uint32_t microseconds;
    uint32_t rest;  // zeros ask for the default budget, and leave the card's interrupts alone
  };
  const Parameters parameters{static_cast<uint32_t>(microseconds), 0};
  return ioctl(epoll.get(), _IOW(0x8A, 1, Parameters), &parameters) == 0;
}

}  // namespace allsum::net
