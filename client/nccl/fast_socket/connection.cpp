#include "client/nccl/fast_socket/connection.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <system_error>

#include "common/base/text.hpp"
#include "common/net/socket.hpp"

namespace allsum::nccl {
namespace {

// A living peer may leave our data unread for as long as it likes, so TCP_USER_TIMEOUT will not do: it also
// ends a connection whose window stays closed. Idle sockets are probed, and is_silent() covers the busy ones.
void keep_alive(const net::Fd& socket, Seconds timeout) {
  constexpr int kProbes = 3;
  const int interval = static_cast<int>(std::clamp(timeout.count() / (kProbes + 1), 1.0, 32767.0));
  if (!net::set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, interval) ||
      !net::set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval) ||
      !net::set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, kProbes) ||
      !net::set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1)) {
    notice_refusal("TCP keep-alive", errno, "a peer that vanishes may go unnoticed");
  }
}

bool is_silent(const net::Fd& socket, Seconds timeout) {
  tcp_info info{};
  socklen_t size = sizeof info;
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return false;
  const bool asked_twice = info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2;
  return asked_twice && std::chrono::milliseconds(info.tcpi_last_ack_recv) > timeout;
}

}  // namespace

Connection::Connection(std::vector<net::Fd> sockets, const NetSettings& settings)
    : settings_(settings),
      sockets_(std::move(sockets)),
      lanes_(sockets_.size() - 1),
      peer_(net::to_string(net::peer_address(control()))) {
  for (const net::Fd& socket : sockets_) keep_alive(socket, settings.peer_timeout);
}

void Connection::open() {
  for (size_t lane = 0; lane < lanes_; ++lane) {
    watches_.emplace_back(lane_socket(lane), settings_.threads,
                          [this, lane] { serve_or_note_failure(lane); });
  }
}

Request* Connection::post(void* data, size_t bytes) {
  const std::lock_guard lock(calls_);
  if (ended_) throw Failure(*ended_);
  Request& request = requests_[slot(posted_)];
  if (request.connection != nullptr) return nullptr;
  request = {this, posted_++, static_cast<std::byte*>(data), bytes};
  try {
    start(request);
  } catch (...) {
    end_with_current_exception();
  }
  return &request;
}

std::optional<size_t> Connection::test(Request& request) {
  const std::lock_guard lock(calls_);
  if (ended_) throw Failure(*ended_);
  try {
    const std::optional<size_t> bytes = advance(request);
    if (bytes) {
      request.connection = nullptr;
    } else {
      check_peer_answers();
    }
    return bytes;
  } catch (...) {
    end_with_current_exception();
  }
}

void Connection::release(const Region& region) {
  const std::lock_guard lock(calls_);
  const auto uses_region = [&](const Request& r) {
    return r.connection != nullptr && r.data < region.data + region.bytes && region.data < r.data + r.bytes;
  };
  if (ended_ || std::ranges::none_of(requests_, uses_region)) return;
  reset_sockets();
  ended_.emplace(abi::Result::kInvalidUsage, "a buffer was deregistered while a message used it");
}

void Connection::close() {
  const std::lock_guard lock(calls_);
  stop_workers();
  if (std::ranges::any_of(requests_, [](const Request& r) { return r.connection != nullptr; }))
    reset_sockets();
  log_info(counters());
}

void Connection::poke(LaneSet lanes) const {
  for (size_t lane = 0; lanes != 0; ++lane, lanes >>= 1) {
    if ((lanes & 1) != 0) watches_[lane].poke();
  }
}

void Connection::serve_or_note_failure(size_t lane) noexcept {
  try {
    serve(lane);
  } catch (...) {
    std::call_once(lane_failure_once_, [this] {
      lane_failure_ = std::current_exception();
      lane_failed_ = true;
    });
  }
}

void Connection::check_peer_answers() {
  const Clock::time_point now = Clock::now();
  if (now - last_check_ < std::chrono::seconds(1)) return;
  last_check_ = now;
  for (const net::Fd& socket : sockets_) {
    if (is_silent(socket, settings_.peer_timeout))
      throw std::system_error(ETIMEDOUT, std::generic_category());
  }
}

void Connection::end_with_current_exception() {
  reset_sockets();
  try {
    throw;
  } catch (const Failure& failure) {
    ended_ = failure;
  } catch (const std::system_error& error) {
    ended_.emplace(abi::Result::kRemoteError, cat("lost the peer at ", peer_, ": ", error.what()));
  } catch (const std::exception& error) {
    ended_.emplace(abi::Result::kSystemError, error.what());
  }
  throw Failure(*ended_);
}

void Connection::stop_workers() {
  // All stop before any goes, since one lane's worker pokes the others.
  for (Watch& watch : watches_) watch.stop();
  watches_.clear();
}

// A reset tells the peer at once.
void Connection::reset_sockets() {
  if (sockets_.empty()) return;
  stop_workers();
  take_back_pages();
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  for (const net::Fd& socket : sockets_)
    setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  sockets_.clear();
}

}  // namespace allsum::nccl
