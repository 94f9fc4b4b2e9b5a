#include "client/nccl/fast_socket/net_comm.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <system_error>

#include "common/base/text.hpp"
#include "common/net/socket.hpp"

namespace allsum::nccl {
namespace {

// Keep-alive notices a vanished peer on an idle socket, and is_unacknowledged() on a busy one.
// TCP_USER_TIMEOUT will not do: it also ends a connection whose peer is alive but leaves our data unread,
// which NCCL allows.
void keep_alive(const net::Fd& socket, Seconds timeout) {
  constexpr int kProbes = 3;
  const int interval = static_cast<int>(std::clamp(timeout.count() / (kProbes + 1), 1.0, 32767.0));
  if (!net::set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, interval) ||
      !net::set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval) ||
      !net::set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, kProbes) ||
      !net::set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1)) {
    log_refusal_once("TCP keep-alive", errno, "a peer that vanishes may go unnoticed");
  }
}

}  // namespace

NetComm::NetComm(std::vector<net::Fd> sockets, const NetSettings& settings)
    : settings_(settings),
      sockets_(std::move(sockets)),
      data_socket_count_(sockets_.size() - kFirstDataSocket),
      peer_(net::to_string(net::peer_address(control()))) {
  if (sockets_.size() <= kFirstDataSocket) throw std::system_error(EPROTO, std::generic_category());
  for (const net::Fd& socket : sockets_) keep_alive(socket, settings.peer_timeout);
}

void NetComm::open() {
  exit_flush_.emplace([this] { return flush(); });
  for (size_t index = 0; has_helpers() && index < data_socket_count_; ++index) {
    watches_.emplace_back(data_socket(index), settings_.threads,
                          [this, index] { serve_or_note_failure(index); });
  }
}

NetRequest* NetComm::post(void* data, size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (error_) throw NcclError(*error_);
  NetRequest& request = requests_[slot(posted_)];
  if (request.connection != nullptr) return nullptr;
  request = {this, posted_++, static_cast<std::byte*>(data), bytes};
  try {
    start(request);
  } catch (...) {
    fail_with_current_exception();
  }
  return &request;
}

std::optional<size_t> NetComm::test(NetRequest& request) {
  const std::lock_guard lock(mutex_);
  if (error_) throw NcclError(*error_);
  try {
    const std::optional<size_t> bytes = advance(request);
    if (bytes) {
      request.connection = nullptr;
    } else {
      check_peer_answers();
    }
    return bytes;
  } catch (...) {
    fail_with_current_exception();
  }
}

void NetComm::release(const MemoryRegion& region) {
  const std::lock_guard lock(mutex_);
  const auto uses_region = [&](const NetRequest& r) {
    return r.connection != nullptr && r.data < region.data + region.bytes && region.data < r.data + r.bytes;
  };
  if (error_ || std::ranges::none_of(requests_, uses_region)) return;
  reset_sockets();
  error_.emplace(abi::Result::kInvalidUsage, "a buffer was deregistered while a message used it");
}

void NetComm::close() {
  exit_flush_.reset();
  const std::lock_guard lock(mutex_);
  stop_helpers();
  if (std::ranges::any_of(requests_, [](const NetRequest& r) { return r.connection != nullptr; }))
    reset_sockets();
  log_info(counters());
}

void NetComm::wake(SocketSet sockets) const {
  for (size_t index = 0; has_helpers() && sockets != 0; ++index, sockets >>= 1) {
    if ((sockets & 1) != 0) watches_[index].wake();
  }
}

void NetComm::serve_here() {
  for (size_t index = 0; !has_helpers() && index < data_socket_count_; ++index) serve_or_note_failure(index);
}

void NetComm::serve_or_note_failure(size_t index) noexcept {
  try {
    serve(index);
  } catch (...) {
    std::call_once(helper_failure_once_, [this] {
      helper_failure_ = std::current_exception();
      helper_failed_ = true;
    });
  }
}

bool NetComm::flush() noexcept {
  // This thread may hold the lock itself, if it exits from a signal handler.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  try {
    return lock && (error_ || helper_failed_ || hand_to_kernel());
  } catch (const std::exception&) {
    return true;
  }
}

void NetComm::check_peer_answers() {
  const Clock::time_point now = Clock::now();
  if (now - last_check_ < std::chrono::seconds(1)) return;
  last_check_ = now;
  for (const net::Fd& socket : sockets_) {
    if (net::is_unacknowledged(socket, settings_.peer_timeout))
      throw std::system_error(ETIMEDOUT, std::generic_category());
  }
}

void NetComm::fail_with_current_exception() {
  reset_sockets();
  try {
    throw;
  } catch (const NcclError& failure) {
    error_ = failure;
  } catch (const std::system_error& error) {
    error_.emplace(abi::Result::kRemoteError, cat("lost the peer at ", peer_, ": ", error.what()));
  } catch (const std::exception& error) {
    error_.emplace(abi::Result::kSystemError, error.what());
  }
  throw NcclError(*error_);
}

void NetComm::stop_helpers() {
  // Stop all watches before destroying any, since one socket's helper thread wakes the others.
  for (SocketWatch& watch : watches_) watch.stop();
  watches_.clear();
}

// Closes with a TCP reset, so that the peer fails at once.
void NetComm::reset_sockets() {
  if (sockets_.empty()) return;
  stop_helpers();
  recall_zero_copy_pages();
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  for (const net::Fd& socket : sockets_)
    setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  sockets_.clear();
}

}  // namespace allsum::nccl
