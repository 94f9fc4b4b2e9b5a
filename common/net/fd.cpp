#include "common/net/fd.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <vector>

namespace allsum::net {
namespace {

class OpenDescriptors {
 public:
  // Never destroyed: descriptors are closed by exit hooks too.
  static OpenDescriptors& instance() {
    static auto* const descriptors = new OpenDescriptors;
    return *descriptors;
  }

  void add(size_t fd) {
    const std::lock_guard lock(mutex_);
    if (open_.size() <= fd) open_.resize(fd + 1);
    open_[fd] = true;
  }

  void close_if_open(size_t fd) {
    const std::lock_guard lock(mutex_);
    close_locked(fd);
  }

 private:
  OpenDescriptors() {
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] { instance().close_all_in_child(); });
  }

  void close_locked(size_t fd) {
    if (open_[fd]) close(static_cast<int>(fd));
    open_[fd] = false;
  }

  void close_all_in_child() {
    for (size_t fd = 0; fd < open_.size(); ++fd) close_locked(fd);
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::vector<bool> open_;
};

// At load, so that no fork can catch the instance half made.
[[gnu::constructor]] void hook_forks() { OpenDescriptors::instance(); }

}  // namespace

Fd::Fd(int fd) : fd_(fd) {
  if (fd >= 0 && fd <= STDERR_FILENO) {
    fd_ = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    const int error = errno;
    close(fd);
    errno = error;
  }
  if (fd_ >= 0) OpenDescriptors::instance().add(static_cast<size_t>(fd_));
}

Fd::~Fd() {
  if (fd_ < 0) return;
  const int error = errno;
  OpenDescriptors::instance().close_if_open(static_cast<size_t>(fd_));
  errno = error;
}

}  // namespace allsum::net
