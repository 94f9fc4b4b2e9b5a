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
  if (!is_done(request) && std::exchange(ack_owed_, false)) acknowledge(true);
  // NCCL tests only its oldest request, so this also reads the headers of later ones.
  while (!is_done(request) && control_done_ < posted() && read_control()) use_buffered();
  const IncomingMessage& message = messages_[slot(request.number)];
  const bool is_spread = request.number < control_done_ && message.spread;
  if (is_spread && !is_done(request)) serve_here();
  const std::exception_ptr data_failure = is_spread ? find_data_failure() : nullptr;
  // This process may exit once the message is done, so its receipts must have gone.
  const bool has_arrived = is_done(request);
  if ((!is_spread || send_receipts()) && has_arrived) return message.bytes;
  // Data sent before the sender closed still arrives, so a socket's error fails only a request that needs it.
  if (request.number >= control_done_) {
    if (control_failure_) std::rethrow_exception(control_failure_);
  } else if (data_failure && message.arrived < message.bytes) {
    std::rethrow_exception(data_failure);
  }
  return std::nullopt;
}

// A sender that has exited closes each socket behind its last stripe, and the others may still be delivering.
std::exception_ptr Receiver::find_data_failure() {
  if (closed_ == 0) return helper_failure();
  const std::lock_guard lock(matching_);
  if (static_cast<size_t>(std::popcount(closed_ | waiting_)) < data_socket_count()) return helper_failure();
  return std::make_exception_ptr(std::system_error(ECONNRESET, std::generic_category()));
}

bool Receiver::is_done(const NetRequest& request) const {
  const IncomingMessage& message = messages_[slot(request.number)];
  return request.number < control_done_ && message.arrived == message.bytes;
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
  // Delayed ACKs would slow a long message down.
  ack_owed_ = header.bytes <= kSmallMessageBytes;
  if (!ack_owed_ && is_delaying_acks_) acknowledge(false);
  std::unique_lock lock(matching_);
  IncomingMessage& message = messages_[slot(headers_read_++)];
  message.data = receive.data;
  message.bytes = header.bytes;
  message.spread = header.spread != 0;
  message.unclaimed = message.spread ? message.bytes : 0;
  message.arrived = 0;
  const SocketSet waiting = std::exchange(waiting_, 0);
  lock.unlock();
  wake(waiting);
}

bool Receiver::read_control() {
  if (control_failure_) return false;
  // At most part of a header or of a line is left in the buffer.
  buffer_end_ -= buffer_begin_;
  std::memmove(buffer_.data(), buffer_.data() + std::exchange(buffer_begin_, 0), buffer_end_);
  // Once the buffer has handed over its last line, the rest of a payload is read straight into place.
  IncomingMessage& message = messages_[slot(control_done_)];
  const bool is_in_payload = headers_read_ > control_done_;
  const bool in_place = is_in_payload && buffer_end_ == 0;
  const std::span<std::byte> target =
      in_place ? std::span(message.data, message.bytes).subspan(message.arrived)
               : std::span(buffer_).first(is_in_payload ? kLineBytes : buffer_.size()).subspan(buffer_end_);
  if (busy_polling_) ++busy_polls_;
  try {
    const size_t moved = bytes_moved(recv(control().get(), target.data(), target.size(), 0));
    in_place ? message.arrived += moved : buffer_end_ += moved;
    return moved != 0;
  } catch (const std::system_error&) {
    control_failure_ = std::current_exception();
    return false;
  }
}

// Sends TCP's pending ACK. A connection is one way, so no reply carries the ACK, and the kernel would send it
// from inside the read that NCCL is waiting for. We delay it until NCCL next has to wait, and no longer,
// since the sender's window may depend on it.
void Receiver::acknowledge(bool delays_next) {
  is_delaying_acks_ = delays_next;
  // Setting the option sends the pending ACK, and clearing it delays the next.
  if (!may_delay_acks_ || (net::set_option(control(), IPPROTO_TCP, TCP_QUICKACK, 1) &&
                           (!delays_next || net::set_option(control(), IPPROTO_TCP, TCP_QUICKACK, 0)))) {
    return;
  }
  log_refusal_once("TCP_QUICKACK", errno, "small messages take a little longer");
  may_delay_acks_ = false;
}

void Receiver::serve(size_t index) {
  StripeReader& reader = readers_[index];
  const int socket = data_socket(index).get();
  // Reads the `bytes` that start `position` bytes into the header and stripe. False until all have come.
  const auto read_into = [&](void* data, size_t position, size_t bytes) {
    while (reader.read < position + bytes) {
      const size_t done = reader.read - position;
      const ssize_t result = recv(socket, static_cast<std::byte*>(data) + done, bytes - done, 0);
      if (result == 0) closed_ |= SocketSet{1} << index;
      if (result == 0 || bytes_moved(result) == 0) return false;
      reader.read += static_cast<size_t>(result);
    }
    return true;
  };
  while (read_into(&reader.header, 0, sizeof reader.header)) {
    if (reader.message == nullptr) reader.message = claim(index, reader.header);
    if (reader.message == nullptr) return;
    const size_t bytes = reader.header.bytes;
    if (!read_into(reader.message->data + reader.header.offset, sizeof reader.header, bytes)) return;
    {
      const std::lock_guard lock(owing_);
      owed_receipts_.push_back(static_cast<uint8_t>(index));
    }
    std::exchange(reader.message, nullptr)->arrived += bytes;
    reader.read = 0;
    if (has_helpers()) send_receipts();
  }
}

// True once none is owed.
bool Receiver::send_receipts() {
  const std::lock_guard lock(owing_);
  if (owed_receipts_.empty()) return true;
  const ssize_t sent =
      send(receipt_socket().get(), owed_receipts_.data(), owed_receipts_.size(), MSG_NOSIGNAL);
  if (sent >= 0) owed_receipts_.erase(owed_receipts_.begin(), owed_receipts_.begin() + sent);
  // The stripes have arrived even if the sender has gone.
  if (sent < 0 && errno != EAGAIN) owed_receipts_.clear();
  return owed_receipts_.empty();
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
