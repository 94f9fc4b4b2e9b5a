// The connecting side: opens sockets to a Listener's handle without blocking.
#pragma once

#include <net/if.h>
#include <poll.h>

#include <cerrno>
#include <vector>

#include "client/nccl/listener.hpp"
#include "client/nccl/report.hpp"
#include "common/base/text.hpp"

namespace allsum::nccl {

class Dialer {
 public:
  // Opens the sockets from `first` up to `last`, of `count` in all.
  Dialer(const Device& device, const Handle& handle, size_t first, size_t last, size_t count, Seconds limit)
      : address_(handle.address(if_nametoindex(device.name.c_str()))),
        next_hello_{handle.secret, static_cast<uint32_t>(first), static_cast<uint32_t>(count)},
        limit_(limit) {
    for (size_t index = first; index <= last; ++index) {
      net::Fd socket = net::start_connect(address_);
      if (!socket) fail(errno);
      sockets_.push_back(std::move(socket));
    }
  }

  // True once every socket has sent its Hello. It does not wait for the listener, whose thread may be busy.
  bool advance() {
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

  bool expired() const { return Clock::now() - started_ > limit_; }
  std::vector<net::Fd>& sockets() { return sockets_; }

 private:
  [[noreturn]] void fail(int error) const {
    const bool ours = error == EMFILE || error == ENFILE || error == EADDRNOTAVAIL;
    throw NcclError(ours ? abi::Result::kSystemError : abi::Result::kRemoteError,
                    cat("cannot connect to ", net::to_string(address_), ": ", net::error_text(error)));
  }

  net::Address address_;
  Hello next_hello_;
  Seconds limit_;
  Clock::time_point started_ = Clock::now();
  std::vector<net::Fd> sockets_;
  size_t hellos_sent_ = 0;
};

}  // namespace allsum::nccl
