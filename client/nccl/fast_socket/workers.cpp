#include "client/nccl/fast_socket/workers.hpp"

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

struct Watch::Task {
  std::function<void()> serve;
  std::mutex serving;
  std::atomic<bool> stopped{false};
};

namespace {

struct Workers {
  std::vector<std::weak_ptr<Worker>> slots;
  size_t turn = 0;
};

constinit config::PerProcess<Workers> process_workers;

}  // namespace

class Worker {
 public:
  // The workers take sockets in turn.
  static std::shared_ptr<Worker> next(size_t threads) {
    const auto workers = process_workers.lock();
    workers->slots.resize(threads);
    std::weak_ptr<Worker>& slot = workers->slots[workers->turn++ % threads];
    std::shared_ptr<Worker> worker = slot.lock();
    if (!worker) slot = worker = std::make_shared<Worker>();
    return worker;
  }

  Worker() : epoll_(epoll_create1(EPOLL_CLOEXEC)), quit_(eventfd(0, EFD_CLOEXEC)) {
    if (!epoll_ || !quit_ || !control(EPOLL_CTL_ADD, quit_.get(), EPOLLIN)) fail();
    thread_ = net::start_thread("allsum-net", [this] { run(); });
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() {
    eventfd_write(quit_.get(), 1);
    thread_.join();
  }

  void add(int socket, const std::shared_ptr<Watch::Task>& task) {
    const std::lock_guard lock(mutex_);
    tasks_[socket] = task;
    if (!control(EPOLL_CTL_ADD, socket, kEvents)) fail();
  }

  // Arming an edge-triggered socket again reports its present state, so no queue of wake-ups is needed.
  void poke(int socket) const { control(EPOLL_CTL_MOD, socket, kEvents); }

  void remove(int socket) {
    const std::lock_guard lock(mutex_);
    control(EPOLL_CTL_DEL, socket, 0);
    tasks_.erase(socket);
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

  std::shared_ptr<Watch::Task> find(int socket) {
    const std::lock_guard lock(mutex_);
    const auto found = tasks_.find(socket);
    return found == tasks_.end() ? nullptr : found->second;
  }

  void run() {
    std::array<epoll_event, 64> events{};
    while (true) {
      const int count = epoll_wait(epoll_.get(), events.data(), events.size(), -1);
      for (int i = 0; i < count; ++i) {
        const int fd = events[static_cast<size_t>(i)].data.fd;
        if (fd == quit_.get()) return;
        const auto task = find(fd);
        if (!task) continue;
        const std::lock_guard lock(task->serving);
        if (!task->stopped) task->serve();
      }
    }
  }

  net::Fd epoll_;
  net::Fd quit_;
  std::mutex mutex_;
  std::unordered_map<int, std::shared_ptr<Watch::Task>> tasks_;
  std::thread thread_;
};

Watch::Watch(const net::Fd& socket, size_t threads, std::function<void()> serve)
    : socket_(socket.get()), worker_(Worker::next(threads)), task_(std::make_shared<Task>()) {
  task_->serve = std::move(serve);
  worker_->add(socket_, task_);
}

Watch::~Watch() {
  stop();
  worker_->remove(socket_);
}

void Watch::poke() const { worker_->poke(socket_); }

void Watch::stop() {
  task_->stopped = true;
  const std::lock_guard wait_for_serve(task_->serving);
}

}  // namespace allsum::nccl
