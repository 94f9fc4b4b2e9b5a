#include "client/nccl/dialer.hpp"

#include <net/if.h>
#include <poll.h>

#include <cerrno>

#include "client/nccl/report.hpp"
#include "common/base/text.hpp"

namespace allsum::nccl {

Dialer::Dialer(const Device& device, const Handle& handle, size_t first, size_t last, size_t count,
               Seconds limit)
    : address_(handle.address(if_nametoindex(device.name.c_str()))),
      next_hello_{handle.secret, static_cast<uint32_t>(first), static_cast<uint32_t>(count)},
      limit_(limit) {
  for (size_t index = first; index <= last; ++index) {
    net::Fd socket = net::start_connect(address_);
    if (!socket) fail(errno);
    sockets_.push_back(std::move(socket));
  }
}

bool Dialer::advance() {
  for (; hellos_sent_ < sockets_.size(); ++hellos_sent_, ++next_hello_.index) {
    const net::Fd& socket = sockets_[hellos_sent_];
    pollfd connected{socket.get(), POLLOUT, 0};
    if (poll(&connected, 1, 0) <= 0) {
      if (expired()) fail(ETIMEDOUT);
      return false;
    }
    if (const int error = net::connect_error(socket); error != 0) fail(error);
    // A new socket's buffer always has room for a Hello, so the write is never short.
    if (send(socket.get(), &next_hello_, sizeof next_hello_, MSG_NOSIGNAL) < 0) fail(errno);
  }
  return true;
}

void Dialer::fail(int error) const {
  const bool ours = error == EMFILE || error == ENFILE || error == EADDRNOTAVAIL;
  throw NcclError(ours ? abi::Result::kSystemError : abi::Result::kRemoteError,
                  cat("cannot connect to ", net::to_string(address_), ": ", net::error_text(error)));
}

}  // namespace allsum::nccl
