#include "client/nccl/fast_socket/helper_threads.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>
#include <atomic>
#include <mutex>
#include <system_error>
#include <unordered_map>
#include <vector>

#include "common/config/per_process.hpp"
#include "common/net/thread.hpp"

namespace allsum::nccl {

struct SocketWatch::Handler {
  std::function<void()> serve;
  std::mutex serving;
  std::atomic<bool> stopped{false};
};

namespace {

struct HelperPool {
  std::vector<std::weak_ptr<HelperThread>> slots;
  size_t turn = 0;
};

constinit config::PerProcess<HelperPool> process_helpers;

}  // namespace

class HelperThread {
 public:
  // Sockets are assigned to the threads round robin.
  static std::shared_ptr<HelperThread> next(size_t threads) {
    const auto pool = process_helpers.lock();
    pool->slots.resize(threads);
    std::weak_ptr<HelperThread>& slot = pool->slots[pool->turn++ % threads];
    std::shared_ptr<HelperThread> helper = slot.lock();
    if (!helper) slot = helper = std::make_shared<HelperThread>();
    return helper;
  }

  HelperThread() : epoll_(epoll_create1(EPOLL_CLOEXEC)), quit_(eventfd(0, EFD_CLOEXEC)) {
    if (!epoll_ || !quit_ || !control(EPOLL_CTL_ADD, quit_.get(), EPOLLIN)) fail();
    thread_ = net::start_thread("allsum-net", [this] { run(); });
  }
  HelperThread(const HelperThread&) = delete;
  HelperThread& operator=(const HelperThread&) = delete;
  ~HelperThread() {
    eventfd_write(quit_.get(), 1);
    thread_.join();
  }

  void add(int socket, const std::shared_ptr<SocketWatch::Handler>& handler) {
    const std::lock_guard lock(mutex_);
    handlers_[socket] = handler;
    if (!control(EPOLL_CTL_ADD, socket, kEvents)) fail();
  }

  // Arming an edge-triggered socket again reports its present state, so no queue of wake-ups is needed.
  void wake(int socket) const { control(EPOLL_CTL_MOD, socket, kEvents); }

  void remove(int socket) {
    const std::lock_guard lock(mutex_);
    control(EPOLL_CTL_DEL, socket, 0);
    handlers_.erase(socket);
  }

 private:
  static constexpr uint32_t kEvents = EPOLLIN | EPOLLOUT | EPOLLET;

  [[noreturn]] static void fail() {
    throw std::system_error(errno, std::generic_category(), "cannot watch a socket");
  }

  bool control(int operation, int fd, uint32_t events) const {
    epoll_event event{.events = events, .data = {.fd = fd}};
    return epoll_ctl(epoll_.get(), operation, fd, &event) == 0;
  }

  std::shared_ptr<SocketWatch::Handler> find(int socket) {
    const std::lock_guard lock(mutex_);
    const auto found = handlers_.find(socket);
    return found == handlers_.end() ? nullptr : found->second;
  }

  void run() {
    std::array<epoll_event, 64> events{};
    while (true) {
      const int count = epoll_wait(epoll_.get(), events.data(), events.size(), -1);
      for (int i = 0; i < count; ++i) {
        const int fd = events[static_cast<size_t>(i)].data.fd;
        if (fd == quit_.get()) return;
        const auto handler = find(fd);
        if (!handler) continue;
        const std::lock_guard lock(handler->serving);
        if (!handler->stopped) handler->serve();
      }
    }
  }

  net::Fd epoll_;
  net::Fd quit_;
  std::mutex mutex_;
  std::unordered_map<int, std::shared_ptr<SocketWatch::Handler>> handlers_;
  std::thread thread_;
};

SocketWatch::SocketWatch(const net::Fd& socket, size_t threads, std::function<void()> serve)
    : socket_(socket.get()), helper_(HelperThread::next(threads)), handler_(std::make_shared<Handler>()) {
  handler_->serve = std::move(serve);
  helper_->add(socket_, handler_);
}

SocketWatch::~SocketWatch() {
  stop();
  helper_->remove(socket_);
}

void SocketWatch::wake() const { helper_->wake(socket_); }

void SocketWatch::stop() {
  handler_->stopped = true;
  const std::lock_guard wait_for_serve(handler_->serving);
}

}  // namespace allsum::nccl
