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
    auto message = reader_.filled(bytes);
    if (!message) continue;
    has_received_ = true;
    const auto* refusal = std::get_if<proto::Refusal>(&*message);
    if (refusal == nullptr || !refusal->is_damage) return message;
    stream_.fail_as_damaged("a message reached it with a bad checksum");
  }
  using State = proto::MessageReader::State;
  if (reader_.state() == State::kMalformed) stream_.fail("the peer does not speak allsum's protocol");
  if (reader_.state() == State::kDamaged) {
    stream_.fail_as_damaged(
        has_received_ ? "a message came from it with a bad checksum"
                      : "it does not speak allsum's protocol, or its first message has a bad checksum");
  }
  return std::nullopt;
}

}  // namespace allsum::net
