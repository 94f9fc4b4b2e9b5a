#include "server/runtime/event_loop.hpp"

#include <thread>
#include <unordered_set>
#include <utility>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/fiber/algo/algorithm.hpp>
#include <boost/fiber/condition_variable.hpp>
#include <boost/fiber/fiber.hpp>
#include <boost/fiber/fixedsize_stack.hpp>
#include <boost/fiber/operations.hpp>

#include "common/base/text.hpp"
#include "common/net/clock.hpp"
#include "common/net/thread.hpp"
#include "server/runtime/log.hpp"

namespace allsum::server {
namespace {

namespace asio = boost::asio;
namespace fibers = boost::fibers;
using Clock = std::chrono::steady_clock;

// Only the pages that a fiber touches are ever resident.
constexpr size_t kStackBytes = 256 << 10;

// Round robin, with Asio's handlers run on the dispatcher fiber. They may wake fibers but must never block.
// NOLINTBEGIN(bugprone-exception-escape): Asio throws here only when memory has run out
class IoScheduler final : public fibers::algo::algorithm {
 public:
  explicit IoScheduler(asio::io_context& io) : io_(io) {}

  void awakened(fibers::context* fiber) noexcept override { fiber->ready_link(ready_); }
  bool has_ready_fibers() const noexcept override { return !ready_.empty(); }

  fibers::context* pick_next() noexcept override {
    if (ready_.empty()) return nullptr;
    // The dispatcher has one turn a round. Without this poll, busy fibers would starve those awaiting I/O.
    if (fibers::context::active()->is_context(fibers::type::dispatcher_context)) io_.poll();
    fibers::context* next = &ready_.front();
    ready_.pop_front();
    return next;
  }

  void suspend_until(const Clock::time_point& deadline) noexcept override {
    deadline == Clock::time_point::max() ? io_.run_one() : io_.run_one_until(deadline);
  }

  void notify() noexcept override {
    asio::post(io_, [] {});
  }

 private:
  asio::io_context& io_;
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
  asio::io_context io{1};
  // Without it an idle io_context stops, and the scheduler would spin.
  asio::executor_work_guard<asio::io_context::executor_type> work{io.get_executor()};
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
  asio::post(state_->io, [&state = *state_, body = std::move(body)]() mutable {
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

// Shared with Asio's handlers, which may run after the Waiter has gone.
struct Waiter::State {
  EventLoop::State& loop;
  Waiter* waiter;
  asio::posix::stream_descriptor socket{loop.io};
  fibers::condition_variable_any wakeup;
  bool woken = false;
  bool watching_read = false;
  bool watching_write = false;
};

Waiter::Waiter(EventLoop& loop) : state_(new State{*loop.state_, this}) { state_->loop.waiters.insert(this); }

Waiter::Waiter(EventLoop& loop, const net::Fd& socket) : Waiter(loop) { state_->socket.assign(socket.get()); }

Waiter::~Waiter() {
  state_->loop.waiters.erase(this);
  state_->waiter = nullptr;
  state_->socket.release();
}

bool Waiter::wait(Time deadline) {
  state_->loop.owner.check();
  const auto watch = [this](asio::posix::descriptor_base::wait_type event, bool Waiter::* ready,
                            bool State::* watching) {
    if (this->*ready || std::exchange((*state_).*watching, true)) return;
    state_->socket.async_wait(event, [state = state_, ready, watching](const boost::system::error_code&) {
      if (state->waiter == nullptr) return;
      (*state).*watching = false;
      state->waiter->*ready = true;
      state->waiter->wake();
    });
  };
  watch(asio::posix::descriptor_base::wait_read, &Waiter::readable, &State::watching_read);
  watch(asio::posix::descriptor_base::wait_write, &Waiter::writable, &State::watching_write);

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
