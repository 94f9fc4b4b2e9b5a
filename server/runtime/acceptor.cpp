#include "server/runtime/acceptor.hpp"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <memory>

#include "common/net/clock.hpp"

namespace allsum::server {
namespace {

using namespace std::chrono_literals;

// A pending connection is evicted only if its next step in the handshake has taken this long.
constexpr Duration kStepLimit = 1s;
constexpr Duration kRetry = 20ms;

net::Fd open_spare() { return net::Fd(open("/", O_RDONLY | O_CLOEXEC)); }

}  // namespace

Acceptor::Acceptor(EventLoop& loop, net::Fd listener, size_t capacity, Serve serve,
                   std::function<void(net::Fd)> reject)
    : loop_(loop),
      listener_(std::move(listener)),
      capacity_(capacity),
      serve_(std::move(serve)),
      reject_(std::move(reject)) {}

void Acceptor::run() {
  loop_.thread().check();
  const net::Fd listener = std::move(listener_);
  // A spare descriptor, freed for a moment when none is left, so that a caller can be accepted and told why.
  net::Fd spare = open_spare();
  Waiter waiter(loop_, listener);
  accepting_ = &waiter;
  while (!closed_ && !waiter.stopping()) {
    bool pause = false;
    if (pending_.size() >= capacity_) {
      evict_oldest();
      pause = true;
    } else if (net::Fd socket = net::accept_from(listener)) {
      admit(std::move(socket));
      waiter.wake();
    } else if (errno == EAGAIN) {
      waiter.readable = false;
    } else if (errno == EMFILE || errno == ENFILE) {
      spare = {};
      if (net::Fd unwanted = net::accept_from(listener)) reject_(std::move(unwanted));
      spare = open_spare();
      pause = true;
    } else {
      pause = true;  // one caller's network error, or a passing lack of memory
    }
    waiter.wait(pause ? net::now() + kRetry : kNever);
  }
  accepting_ = nullptr;
}

void Acceptor::close() {
  loop_.thread().check();
  closed_ = true;
  if (accepting_ != nullptr) accepting_->wake();
}

void Acceptor::admit(net::Fd socket) {
  const auto connection = pending_.insert(pending_.end(), {socket.get(), net::now()});
  loop_.spawn(
      [this, shared = std::make_shared<net::Fd>(std::move(socket)),
       slot = std::make_shared<PendingSlot>(*this, connection)] { serve_(std::move(*shared), *slot); });
}

void Acceptor::evict_oldest() {
  const auto oldest = std::ranges::find(pending_, false, &PendingConnection::evicted);
  if (oldest == pending_.end() || net::now() - oldest->since < kStepLimit) return;
  // Unread bytes mean that this thread is behind and not the peer, as happens when a large job connects.
  if (pollfd entry{oldest->socket, POLLIN, 0}; !oldest->is_stalled && poll(&entry, 1, 0) == 1)
    return pending_.splice(pending_.end(), pending_, oldest);
  oldest->evicted = true;
  shutdown(oldest->socket, SHUT_RDWR);
}

void Acceptor::PendingSlot::note_progress() {
  connection_->since = net::now();
  connection_->is_stalled = false;
  acceptor_->pending_.splice(acceptor_->pending_.end(), acceptor_->pending_, connection_);
}

void Acceptor::PendingSlot::note_stall() {
  connection_->is_stalled = net::now() - connection_->since >= kStepLimit;
}

void Acceptor::PendingSlot::release() {
  if (acceptor_ == nullptr) return;
  const bool was_full = acceptor_->pending_.size() >= acceptor_->capacity_;
  acceptor_->pending_.erase(connection_);
  if (was_full && acceptor_->accepting_ != nullptr) acceptor_->accepting_->wake();
  acceptor_ = nullptr;
}

}  // namespace allsum::server
