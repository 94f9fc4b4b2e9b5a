#pragma once

#include <sys/epoll.h>

#include <algorithm>
#include <cerrno>
#include <span>
#include <stdexcept>

#include "common/net/socket.hpp"

namespace allsum::net {

// Edge-triggered, so a descriptor is registered once, and a Doorbell never has to be cleared.
class Epoll {
 public:
  Epoll() : fd_(epoll_create1(EPOLL_CLOEXEC)) { check(static_cast<bool>(fd_)); }

  const Fd& fd() const { return fd_; }
  void add(int fd, uint32_t events, void* tag) const { check(try_add(fd, events, tag)); }
  bool try_add(int fd, uint32_t events, void* tag) const {
    epoll_event event{events | EPOLLET, {.ptr = tag}};
    return epoll_ctl(fd_.get(), EPOLL_CTL_ADD, fd, &event) == 0;
  }
  // Closing is not enough while a child that is about to exec holds a copy.
  void remove(int fd) const { epoll_ctl(fd_.get(), EPOLL_CTL_DEL, fd, nullptr); }

  std::span<epoll_event> wait(std::span<epoll_event> room, int milliseconds) const {
    return room.first(
        std::max(epoll_wait(fd_.get(), room.data(), static_cast<int>(room.size()), milliseconds), 0));
  }

 private:
  static void check(bool has_worked) {
    if (!has_worked) throw std::runtime_error("cannot set up epoll: " + error_text(errno));
  }

  Fd fd_;
};

}  // namespace allsum::net
