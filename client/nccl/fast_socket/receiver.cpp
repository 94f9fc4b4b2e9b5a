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
    : NetComm(std::move(sockets), settings), readers_(data_socket_count()) {
  const auto microseconds = static_cast<int>(settings.socket_tuning.busy_poll_microseconds);
  if (microseconds == 0) return;
  // Only the control socket: NCCL's thread spins on it anyway, and with this each read also polls the card.
  busy_polling_ = net::set_option(control(), SOL_SOCKET, SO_BUSY_POLL, microseconds);
  if (!busy_polling_) log_refusal_once("SO_BUSY_POLL", errno, "small messages wait for the card's interrupt");
}

void Receiver::start(const NetRequest& /*request*/) { use_buffered(); }

std::optional<size_t> Receiver::advance(const NetRequest& request) {
  if (!is_done(request) && std::exchange(ack_owed_, false)) acknowledge();
  // NCCL tests only its oldest request, so this also reads the headers of later ones.
  while (!is_done(request) && control_done_ < posted() && fill_buffer()) use_buffered();
  const std::exception_ptr data_failure = helper_failure();
  const IncomingMessage& message = messages_[slot(request.number)];
  if (is_done(request)) return message.bytes;
  // Data sent before the sender closed still arrives, so a socket's error fails only a request that needs it.
  if (request.number >= control_done_) {
    if (control_failure_) std::rethrow_exception(control_failure_);
  } else if (data_failure && message.arrived < message.bytes) {
    std::rethrow_exception(data_failure);
  }
  return std::nullopt;
}

bool Receiver::is_done(const NetRequest& request) const {
  const IncomingMessage& message = messages_[slot(request.number)];
  return request.number < control_done_ && (!message.spread || message.acknowledged == message.bytes);
}

void Receiver::use_buffered() {
  for (; control_done_ < posted(); ++control_done_) {
    if (headers_read_ == control_done_) {
      MessageHeader header{};
      if (buffer_end_ - buffer_begin_ < sizeof header) return;
      std::memcpy(&header, &buffer_[buffer_begin_], sizeof header);
      buffer_begin_ += sizeof header;
      match_header(header);
    }
    IncomingMessage& message = messages_[slot(control_done_)];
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

void Receiver::match_header(const MessageHeader& header) {
  const NetRequest& receive = request(headers_read_);
  if (header.bytes > receive.bytes) {
    throw NcclError(abi::Result::kInvalidUsage,
                    cat("the peer at ", peer(), " sent ", header.bytes, " bytes to a receive of ",
                        receive.bytes, "; the ranks' calls or NCCL settings differ"));
  }
  std::unique_lock lock(matching_);
  IncomingMessage& message = messages_[slot(headers_read_++)];
  message.data = receive.data;
  message.bytes = header.bytes;
  message.spread = header.spread != 0;
  message.unclaimed = message.spread ? message.bytes : 0;
  message.arrived = 0;
  message.acknowledged = 0;
  const SocketSet waiting = std::exchange(waiting_, 0);
  lock.unlock();
  wake(waiting);
}

bool Receiver::fill_buffer() {
  if (control_failure_) return false;
  // At most part of a header or of a line is left in the buffer.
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

// Sends TCP's pending ACK. A connection is one way, so no reply carries the ACK, and the kernel would send it
// from inside the read that NCCL is waiting for. We delay it until NCCL next has to wait, and no longer,
// since the sender's window may depend on it.
void Receiver::acknowledge() {
  // Setting the option sends the pending ACK, and clearing it delays the next.
  if (!delaying_acks_ || (net::set_option(control(), IPPROTO_TCP, TCP_QUICKACK, 1) &&
                          net::set_option(control(), IPPROTO_TCP, TCP_QUICKACK, 0))) {
    return;
  }
  log_refusal_once("TCP_QUICKACK", errno, "small messages take a little longer");
  delaying_acks_ = false;
}

void Receiver::serve(size_t index) {
  StripeReader& reader = readers_[index];
  reader.thread.check();
  const int socket = data_socket(index).get();
  // Reads the `bytes` that start `position` bytes into the header and stripe. False until all have come.
  const auto read_into = [&](void* data, size_t position, size_t bytes) {
    while (reader.read < position + bytes) {
      const size_t done = reader.read - position;
      const size_t moved = bytes_moved(recv(socket, static_cast<std::byte*>(data) + done, bytes - done, 0));
      if (moved == 0) return false;
      reader.read += moved;
    }
    return true;
  };
  while (read_into(&reader.header, 0, sizeof reader.header)) {
    if (reader.message == nullptr) reader.message = claim(index, reader.header);
    if (reader.message == nullptr) return;
    const size_t bytes = reader.header.bytes;
    if (reader.read < sizeof reader.header + bytes) {
      if (!read_into(reader.message->data + reader.header.offset, sizeof reader.header, bytes)) return;
      reader.message->arrived += bytes;
    }
    // Other errors are ignored: the stripe has arrived even if the sender has gone.
    const char receipt = 0;
    if (send(socket, &receipt, 1, MSG_NOSIGNAL) < 0 && errno == EAGAIN) return;
    reader.message->acknowledged += bytes;
    reader.read = 0;
    reader.message = nullptr;
  }
}

Receiver::IncomingMessage* Receiver::claim(size_t index, const StripeHeader& header) {
  const std::lock_guard lock(matching_);
  if (header.message >= headers_read_) {
    waiting_ |= SocketSet{1} << index;
    return nullptr;
  }
  IncomingMessage& message = messages_[slot(header.message)];
  if (headers_read_ - header.message > messages_.size() || header.bytes == 0 ||
      header.bytes > message.unclaimed || size_t{header.offset} + header.bytes > message.bytes) {
    throw std::system_error(EPROTO, std::generic_category());
  }
  message.unclaimed -= header.bytes;
  return &message;
}

std::string Receiver::counters() const {
  return cat("received from ", peer(), ": messages=", control_done_, " busy_polls=", busy_polls_);
}

}  // namespace allsum::nccl
