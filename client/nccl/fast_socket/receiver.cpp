#include "client/nccl/fast_socket/receiver.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cstring>
#include <system_error>
#include <utility>

#include "client/nccl/transfer.hpp"
#include "common/base/text.hpp"
#include "common/net/socket.hpp"

namespace allsum::nccl {

Receiver::Receiver(std::vector<net::Fd> sockets, const NetSettings& settings)
    : Connection(std::move(sockets), settings), lanes_(lanes()) {
  if (settings.socket_tuning.busy_poll_microseconds == 0) return;
  // Only the control socket: NCCL's thread spins on it anyway, and with this each read also polls the card.
  busy_polling_ =
      net::set_option(control(), SOL_SOCKET, SO_BUSY_POLL, settings.socket_tuning.busy_poll_microseconds);
  if (!busy_polling_) notice_refusal("SO_BUSY_POLL", errno, "small messages wait for the card's interrupt");
}

void Receiver::start(const Request& /*request*/) { use_buffered(); }

std::optional<size_t> Receiver::advance(const Request& request) {
  if (!is_done(request) && std::exchange(ack_owed_, false)) acknowledge();
  // NCCL tests only its oldest request, so this reads the later ones' records too.
  while (!is_done(request) && recorded_ < posted() && fill_buffer()) use_buffered();
  const std::exception_ptr lanes_failure = lane_failure();
  const Message& message = messages_[slot(request.number)];
  if (is_done(request)) return message.bytes;
  // What was sent before the sender closed is still delivered, so only a socket that is needed can fail it.
  if (request.number >= recorded_) {
    if (control_failure_) std::rethrow_exception(control_failure_);
  } else if (lanes_failure && message.arrived < message.bytes) {
    std::rethrow_exception(lanes_failure);
  }
  return std::nullopt;
}

bool Receiver::is_done(const Request& request) const {
  const Message& message = messages_[slot(request.number)];
  return request.number < recorded_ && (!message.spread || message.receipted == message.bytes);
}

void Receiver::use_buffered() {
  for (; recorded_ < posted(); ++recorded_) {
    if (announced_ == recorded_) {
      Record record{};
      if (buffer_end_ - buffer_begin_ < sizeof record) return;
      std::memcpy(&record, &buffer_[buffer_begin_], sizeof record);
      buffer_begin_ += sizeof record;
      announce(record);
    }
    Message& message = messages_[slot(recorded_)];
    if (message.spread) continue;
    const size_t buffered = buffer_end_ - buffer_begin_;
    const size_t missing = message.bytes - message.arrived;
    const size_t bytes = buffered >= missing ? missing : whole_lines(buffered);
    std::copy_n(buffer_.data() + buffer_begin_, bytes, message.data + message.arrived);
    buffer_begin_ += bytes;
    message.arrived += bytes;
    if (bytes < missing) return;
  }
}

void Receiver::announce(const Record& record) {
  const Request& receive = request(announced_);
  if (record.bytes > receive.bytes) {
    throw Failure(abi::Result::kInvalidUsage,
                  cat("the peer at ", peer(), " sent ", record.bytes, " bytes to a receive of ",
                      receive.bytes, "; the ranks' calls or NCCL settings differ"));
  }
  std::unique_lock lock(matching_);
  Message& message = messages_[slot(announced_++)];
  message.data = receive.data;
  message.bytes = record.bytes;
  message.spread = record.spread != 0;
  message.unclaimed = message.spread ? message.bytes : 0;
  message.arrived = 0;
  message.receipted = 0;
  const LaneSet waiting = std::exchange(waiting_, 0);
  lock.unlock();
  poke(waiting);
}

bool Receiver::fill_buffer() {
  if (control_failure_) return false;
  // At most part of a record or of a line is left.
  buffer_end_ -= buffer_begin_;
  std::memmove(buffer_.data(), buffer_.data() + std::exchange(buffer_begin_, 0), buffer_end_);
  if (busy_polling_) ++busy_polls_;
  try {
    const size_t moved =
        bytes_moved(recv(control().get(), &buffer_[buffer_end_], buffer_.size() - buffer_end_, 0));
    buffer_end_ += moved;
    ack_owed_ |= moved != 0;
    return moved != 0;
  } catch (const std::system_error&) {
    control_failure_ = std::current_exception();
    return false;
  }
}

// A connection is one way, so there is no reply for TCP's acknowledgement to ride on, and the kernel would
// send it from inside the read that NCCL is waiting for. It is held back until NCCL next has to wait, and no
// longer: the sender's window may be waiting for it.
void Receiver::acknowledge() {
  // The first sends what is pending, and the second goes back to delaying.
  if (!delaying_acks_ || (net::set_option(control(), IPPROTO_TCP, TCP_QUICKACK, 1) &&
                          net::set_option(control(), IPPROTO_TCP, TCP_QUICKACK, 0))) {
    return;
  }
  notice_refusal("TCP_QUICKACK", errno, "small messages take a little longer");
  delaying_acks_ = false;
}

void Receiver::serve(size_t index) {
  Lane& lane = lanes_[index];
  const int socket = lane_socket(index).get();
  const auto read_into = [&](std::byte* data, size_t bytes) {
    const size_t moved = bytes_moved(recv(socket, data, bytes, 0));
    lane.read += moved;
    return moved != 0;
  };
  while (true) {
    while (lane.read < sizeof lane.header) {
      if (!read_into(reinterpret_cast<std::byte*>(&lane.header) + lane.read, sizeof lane.header - lane.read))
        return;
    }
    if (lane.message == nullptr) lane.message = claim(index, lane.header);
    if (lane.message == nullptr) return;
    const size_t bytes = lane.header.bytes;
    if (lane.read < sizeof lane.header + bytes) {
      while (lane.read < sizeof lane.header + bytes) {
        const size_t done = lane.read - sizeof lane.header;
        if (!read_into(lane.message->data + lane.header.offset + done, bytes - done)) return;
      }
      lane.message->arrived += bytes;
    }
    // If the sender has gone, the piece is good all the same.
    const char receipt = 0;
    if (send(socket, &receipt, 1, MSG_NOSIGNAL) < 0 && errno == EAGAIN) return;
    lane.message->receipted += bytes;
    lane = {};
  }
}

Receiver::Message* Receiver::claim(size_t lane, const PieceHeader& header) {
  const std::lock_guard lock(matching_);
  if (header.message >= announced_) {
    waiting_ |= LaneSet{1} << lane;
    return nullptr;
  }
  Message& message = messages_[slot(header.message)];
  if (announced_ - header.message > messages_.size() || header.bytes == 0 ||
      header.bytes > message.unclaimed || size_t{header.offset} + header.bytes > message.bytes) {
    throw std::system_error(EPROTO, std::generic_category());
  }
  message.unclaimed -= header.bytes;
  return &message;
}

std::string Receiver::counters() const {
  return cat("received from ", peer(), ": messages=", recorded_, " busy_polls=", busy_polls_);
}

}  // namespace allsum::nccl
