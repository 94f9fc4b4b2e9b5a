#include "common/net/channel.hpp"

namespace allsum::net {

Channel::Channel(Fd socket) : stream_(std::move(socket)) { reader_.set_limit(proto::kMaxHandshakeBytes); }

void Channel::send(const proto::Message& message) {
  if (unsent_.size() > proto::kMaxMessageBytes) return stream_.fail("the peer has stopped reading");
  proto::encode(message, unsent_);
  flush();
}

void Channel::flush() {
  if (unsent_.empty()) return;
  const iovec part{unsent_.data(), unsent_.size()};
  unsent_.erase(unsent_.begin(), unsent_.begin() + static_cast<ptrdiff_t>(stream_.write({&part, 1})));
}

std::optional<proto::Message> Channel::receive() {
  while (const size_t bytes = stream_.read(reader_.room())) {
    if (auto message = reader_.filled(bytes)) return message;
  }
  if (reader_.malformed()) stream_.fail("the peer does not speak allsum's protocol");
  return std::nullopt;
}

}  // namespace allsum::net
