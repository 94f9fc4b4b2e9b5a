#include "server/runtime/doorway.hpp"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <memory>

#include "common/net/clock.hpp"

namespace allsum::server {
namespace {

using namespace std::chrono_literals;

// For a guest's next step in the handshake.
constexpr Duration kFairChance = 1s;
constexpr Duration kRetry = 20ms;

net::Fd open_spare() { return net::Fd(open("/", O_RDONLY | O_CLOEXEC)); }

}  // namespace

Doorway::Doorway(EventLoop& loop, net::Fd listener, size_t capacity, Serve serve,
                 std::function<void(net::Fd)> turn_away)
    : loop_(loop),
      listener_(std::move(listener)),
      capacity_(capacity),
      serve_(std::move(serve)),
      turn_away_(std::move(turn_away)) {}

void Doorway::run() {
  const net::Fd listener = std::move(listener_);
  // Given up for a moment when descriptors run out, so that a caller can be told why instead of being left to
  // wait.
  net::Fd spare = open_spare();
  Waiter waiter(loop_, listener);
  acceptor_ = &waiter;
  while (!closed_ && !waiter.stopping()) {
    bool pause = false;
    if (guests_.size() >= capacity_) {
      evict_oldest();
      pause = true;
    } else if (net::Fd socket = net::accept_from(listener)) {
      admit(std::move(socket));
      waiter.wake();
    } else if (errno == EAGAIN) {
      waiter.readable = false;
    } else if (errno == EMFILE || errno == ENFILE) {
      spare = {};
      if (net::Fd unwanted = net::accept_from(listener)) turn_away_(std::move(unwanted));
      spare = open_spare();
      pause = true;
    } else {
      pause = true;  // one caller's network error, or a passing lack of memory
    }
    waiter.wait(pause ? net::now() + kRetry : kNever);
  }
  acceptor_ = nullptr;
}

void Doorway::close() {
  closed_ = true;
  if (acceptor_ != nullptr) acceptor_->wake();
}

void Doorway::admit(net::Fd socket) {
  const auto guest = guests_.insert(guests_.end(), {socket.get(), net::now()});
  loop_.spawn([this, shared = std::make_shared<net::Fd>(std::move(socket)),
               pass = std::make_shared<Pass>(*this, guest)] { serve_(std::move(*shared), *pass); });
}

void Doorway::evict_oldest() {
  const auto oldest = std::ranges::find(guests_, false, &Guest::evicted);
  if (oldest == guests_.end() || net::now() - oldest->since < kFairChance) return;
  // When a large job connects, it is this thread that is behind, and the guest's answer lies unread.
  if (pollfd entry{oldest->socket, POLLIN, 0}; !oldest->dawdles && poll(&entry, 1, 0) == 1)
    return guests_.splice(guests_.end(), guests_, oldest);
  oldest->evicted = true;
  shutdown(oldest->socket, SHUT_RDWR);
}

void Doorway::Pass::renew() {
  guest_->since = net::now();
  guest_->dawdles = false;
  doorway_->guests_.splice(doorway_->guests_.end(), doorway_->guests_, guest_);
}

void Doorway::Pass::note_no_step() { guest_->dawdles = net::now() - guest_->since >= kFairChance; }

void Doorway::Pass::give_up() {
  if (doorway_ == nullptr) return;
  const bool was_full = doorway_->guests_.size() >= doorway_->capacity_;
  doorway_->guests_.erase(guest_);
  if (was_full && doorway_->acceptor_ != nullptr) doorway_->acceptor_->wake();
  doorway_ = nullptr;
}

}  // namespace allsum::server
