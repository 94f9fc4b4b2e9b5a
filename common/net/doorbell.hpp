#pragma once

#include <sys/eventfd.h>

#include <cerrno>
#include <stdexcept>

#include "common/net/socket.hpp"

namespace allsum::net {

// Wakes a thread out of poll or epoll.
class Doorbell {
 public:
  Doorbell() : fd_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
    if (!fd_) throw std::runtime_error("cannot create an eventfd: " + error_text(errno));
  }

  int fd() const { return fd_.get(); }
  void ring() const { eventfd_write(fd_.get(), 1); }
  void clear() const {
    eventfd_t count = 0;
    eventfd_read(fd_.get(), &count);
  }

 private:
  Fd fd_;
};

}  // namespace allsum::net
