#pragma once

#include <utility>

namespace allsum::net {

// Owns a descriptor, and guards it against two habits of host processes:
// - It is never 0, 1 or 2, where a process that closed those would print into it.
// - A forked child closes it. Otherwise a data loader would keep a dead worker's connections open.
//   So a descriptor meant for a child must not be held in an Fd.
class Fd {
 public:
  Fd() = default;
  // Takes a system call's result. If that is negative the Fd is empty and errno is left as it was.
  explicit Fd(int fd);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace allsum::net
