#include "common/net/dial.hpp"

#include <cerrno>
#include <utility>

#include "common/net/socket.hpp"

namespace allsum::net {

using proto::Status;

Dial::Dial(const Address& address, Credentials credentials) : credentials_(std::move(credentials)) {
  if (Fd socket = start_connect(address)) {
    channel_.emplace(std::move(socket));
  } else {
    fail(errno);
  }
}

pollfd Dial::poll_entry() const {
  if (!channel_ || failure_) return {-1, 0, 0};
  const bool writing = !handshake_ || handshake_->wants_write(*channel_);
  return {channel_->stream().socket().get(), static_cast<short>(writing ? POLLOUT : POLLIN), 0};
}

bool Dial::advance() {
  if (failure_) return false;
  if (!handshake_) {
    if (const int error = connect_error(channel_->stream().socket()); error != 0) {
      fail(error);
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

void Dial::fail(int error) {
  const bool is_local = error == EMFILE || error == ENFILE;
  failure_ = {is_local ? Status::kSystemError : Status::kPoolLost, error_text(error)};
}

}  // namespace allsum::net
