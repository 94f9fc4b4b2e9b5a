#include "server/runtime/event_loop.hpp"

#include <array>
#include <thread>
#include <unordered_set>
#include <utility>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/fiber/algo/algorithm.hpp>
#include <boost/fiber/condition_variable.hpp>
#include <boost/fiber/fiber.hpp>
#include <boost/fiber/fixedsize_stack.hpp>
#include <boost/fiber/operations.hpp>

#include "common/base/text.hpp"
#include "common/net/clock.hpp"
#include "common/net/doorbell.hpp"
#include "common/net/epoll.hpp"
#include "common/net/thread.hpp"
#include "server/runtime/log.hpp"

namespace allsum::server {
namespace {

namespace asio = boost::asio;
namespace fibers = boost::fibers;
using Clock = std::chrono::steady_clock;

// Only the pages that a fiber touches are ever resident.
constexpr size_t kStackBytes = 256 << 10;

}  // namespace

// Sockets are watched here and not by Asio, which makes a system call to arm each wait.
class Reactor {
 public:
  Reactor() { epoll.add(doorbell_.fd(), EPOLLIN, nullptr); }

  // From any thread.
  void post(std::function<void()> handler) {
    asio::post(handlers_, std::move(handler));
    doorbell_.ring();
  }
  void interrupt() const { doorbell_.ring(); }

  void run_once(int milliseconds) {
    for (const epoll_event& event : epoll.wait(events_, milliseconds)) {
      if (event.data.ptr == nullptr) {
        handlers_.poll();
      } else {
        static_cast<Waiter*>(event.data.ptr)->on_events(event.events);
      }
    }
  }

  net::Epoll epoll;  // a socket's tag is its Waiter

 private:
  net::Doorbell doorbell_;
  asio::io_context handlers_{1};
  // Without it an idle io_context stops.
  asio::executor_work_guard<asio::io_context::executor_type> work_{handlers_.get_executor()};
  std::array<epoll_event, 256> events_{};
};

namespace {

// Round robin, with the Reactor run on the dispatcher fiber. Its handlers may wake fibers but must never
// block. NOLINTBEGIN(bugprone-exception-escape): Asio throws here only when memory has run out
class IoScheduler final : public fibers::algo::algorithm {
 public:
  explicit IoScheduler(Reactor& io) : io_(io) {}

  void awakened(fibers::context* fiber) noexcept override { fiber->ready_link(ready_); }
  bool has_ready_fibers() const noexcept override { return !ready_.empty(); }

  fibers::context* pick_next() noexcept override {
    if (ready_.empty()) return nullptr;
    // The dispatcher has one turn a round. Without this poll, busy fibers would starve those awaiting I/O.
    if (fibers::context::active()->is_context(fibers::type::dispatcher_context)) io_.run_once(0);
    fibers::context* next = &ready_.front();
    ready_.pop_front();
    return next;
  }

  void suspend_until(const Clock::time_point& deadline) noexcept override {
    const auto limit = std::clamp<Clock::duration>(deadline - Clock::now(), {}, std::chrono::hours(1));
    io_.run_once(static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(limit).count()));
  }

  void notify() noexcept override { io_.interrupt(); }

 private:
  Reactor& io_;
  fibers::scheduler::ready_queue_type ready_;
};
// NOLINTEND(bugprone-exception-escape)

template <class Step>
void log_if_it_throws(const Step& step) try {
  step();
} catch (const std::exception& error) {
  log(LogLevel::kError, cat("a fiber failed: ", error.what()));
}

struct NoLock {
  void lock() {}
  void unlock() {}
};

}  // namespace

struct EventLoop::State {
  // Outlives the thread, whose scheduler uses it until the very end.
  Reactor io;
  std::unordered_set<Waiter*> waiters;
  size_t fibers = 0;
  bool stopping = false;
  fibers::condition_variable_any fiber_ended;
  ThreadChecker owner;
  std::thread thread;
};

EventLoop::EventLoop(const char* name) : state_(std::make_unique<State>()) {
  state_->thread = net::start_thread(name, [&state = *state_] {
    state.owner.check();
    fibers::use_scheduling_algorithm<IoScheduler>(state.io);
    NoLock no_lock;
    state.fiber_ended.wait(no_lock, [&] { return state.stopping && state.fibers == 0; });
  });
}

EventLoop::~EventLoop() { stop(); }  // NOLINT(bugprone-exception-escape): only when memory has run out

void EventLoop::spawn(std::function<void()> body) {
  state_->io.post([&state = *state_, body = std::move(body)]() mutable {
    if (state.stopping) return;
    auto run = [&state, body = std::move(body)]() mutable {
      log_if_it_throws(std::exchange(body, nullptr));
      --state.fibers;
      if (state.stopping) state.fiber_ended.notify_one();
    };
    log_if_it_throws([&] {
      fibers::fiber(std::allocator_arg, fibers::fixedsize_stack(kStackBytes), std::move(run)).detach();
      ++state.fibers;
    });
  });
}

void EventLoop::stop() {
  if (!state_->thread.joinable()) return;
  spawn([&state = *state_] {
    state.stopping = true;
    for (Waiter* waiter : state.waiters) waiter->wake();
  });
  state_->thread.join();
}

void EventLoop::yield() { boost::this_fiber::yield(); }

const ThreadChecker& EventLoop::thread() const { return state_->owner; }

struct Waiter::State {
  EventLoop::State& loop;
  int socket = -1;
  fibers::condition_variable_any wakeup;
  bool woken = false;
};

Waiter::Waiter(EventLoop& loop) : state_(new State{*loop.state_}) { state_->loop.waiters.insert(this); }

Waiter::Waiter(EventLoop& loop, const net::Fd& socket) : Waiter(loop) {
  state_->loop.io.epoll.add(socket.get(), EPOLLIN | EPOLLOUT | EPOLLRDHUP, this);
  state_->socket = socket.get();
}

Waiter::~Waiter() {
  state_->loop.waiters.erase(this);
  if (state_->socket >= 0) state_->loop.io.epoll.remove(state_->socket);
}

void Waiter::on_events(uint32_t events) {
  const bool has_ended = (events & (EPOLLHUP | EPOLLERR)) != 0;
  is_ending = is_ending || has_ended || (events & EPOLLRDHUP) != 0;
  if ((is_ending || (events & EPOLLIN) != 0) && !std::exchange(readable, true)) wake();
  if ((has_ended || (events & EPOLLOUT) != 0) && !std::exchange(writable, true)) wake();
}

bool Waiter::wait(Time deadline) {
  state_->loop.owner.check();
  NoLock no_lock;
  const auto over = [this] { return state_->woken || state_->loop.stopping; };
  if (over()) {
    // A fiber that is woken again and again must still let the others run.
    EventLoop::yield();
  } else if (deadline == kNever) {
    state_->wakeup.wait(no_lock, over);
  } else {
    state_->wakeup.wait_until(no_lock, Clock::time_point(deadline), over);
  }
  state_->woken = false;
  return !stopping() && (deadline == kNever || net::now() < deadline);
}

bool Waiter::sleep(Duration time) {
  const Time deadline = net::now() + time;
  while (wait(deadline)) {
  }
  return !stopping();
}

bool Waiter::stopping() const { return state_->loop.stopping; }

void Waiter::wake() {
  state_->loop.owner.check();
  if (!std::exchange(state_->woken, true)) state_->wakeup.notify_one();
}

}  // namespace allsum::server
