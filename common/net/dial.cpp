#include "common/net/dial.hpp"

#include <cerrno>
#include <memory>
#include <utility>

#include "common/net/socket.hpp"
#include "common/net/thread.hpp"

namespace allsum::net {
namespace {

using proto::Status;

// getaddrinfo can block for many seconds and cannot be interrupted, so it runs on a detached thread.
std::future<std::vector<Address>> look_up(const config::Endpoint& endpoint) {
  const auto task =
      std::make_shared<std::packaged_task<std::vector<Address>()>>([endpoint] { return resolve(endpoint); });
  auto result = task->get_future();
  start_thread("allsum-lookup", [task] { (*task)(); }).detach();
  return result;
}

}  // namespace

Dial::Dial(const config::Endpoint& endpoint, Credentials credentials, RetryState retry)
    : credentials_(std::move(credentials)),
      lookup_(std::move(retry.lookup)),
      addresses_(resolve_numeric(endpoint)),
      first_address_(retry.first_address) {
  if (!addresses_.empty()) {
    try_next_address();
  } else if (!lookup_.valid()) {
    lookup_ = look_up(endpoint);
  }
}

Dial::Dial(const Address& address, Credentials credentials)
    : credentials_(std::move(credentials)), addresses_{address} {
  try_next_address();
}

pollfd Dial::poll_entry() const {
  if (!channel_ || failure_) return {-1, 0, 0};
  const bool writing = !handshake_ || handshake_->wants_write(*channel_);
  return {channel_->stream().socket().get(), static_cast<short>(writing ? POLLOUT : POLLIN), 0};
}

bool Dial::advance() {
  if (failure_) return false;
  if (lookup_.valid()) {
    if (lookup_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    try {
      addresses_ = lookup_.get();
      try_next_address();
    } catch (const std::runtime_error& error) {
      failure_ = {Status::kPoolLost, error.what()};
    }
    return false;
  }
  if (!handshake_) {
    last_error_ = connect_error(channel_->stream().socket());
    if (last_error_ != 0) {
      try_next_address();
      return false;
    }
    handshake_.emplace(Side::kWorker, credentials_);
  }
  if (handshake_->advance(*channel_)) return true;
  if (channel_->stream().failed()) failure_ = channel_->stream().failure();
  if (failure_ && handshake_->refused()) failure_->status = Status::kRefused;
  return false;
}

bool Dial::has_advanced() {
  return handshake_ && std::exchange(stage_, handshake_->stage()) != handshake_->stage();
}

void Dial::try_next_address() {
  while (tried_ < addresses_.size()) {
    ++tried_;
    if (Fd socket = start_connect(address())) {
      channel_.emplace(std::move(socket));
      return;
    }
    last_error_ = errno;
  }
  const bool is_local_error = last_error_ == EMFILE || last_error_ == ENFILE;
  failure_ = {is_local_error ? Status::kSystemError : Status::kPoolLost, error_text(last_error_)};
}

}  // namespace allsum::net
