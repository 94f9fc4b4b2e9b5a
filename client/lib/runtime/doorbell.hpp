#pragma once

#include <sys/eventfd.h>

#include <cerrno>
#include <system_error>

#include "common/net/fd.hpp"

namespace allsum::client {

// Wakes a thread out of poll or epoll.
class Doorbell {
 public:
  Doorbell() : fd_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
    if (!fd_) throw std::system_error(errno, std::generic_category(), "cannot create an eventfd");
  }

  int fd() const { return fd_.get(); }
  void ring() const { eventfd_write(fd_.get(), 1); }
  void clear() const {
    eventfd_t count = 0;
    eventfd_read(fd_.get(), &count);
  }

 private:
  net::Fd fd_;
};

}  // namespace allsum::client
