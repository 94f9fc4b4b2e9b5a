#include "client/nccl/fast_socket/stripe_writer.hpp"

#include <sys/socket.h>

#include <array>
#include <system_error>

#include "client/nccl/report.hpp"
#include "client/nccl/transfer.hpp"

namespace allsum::nccl {

StripeWriter::StripeWriter(const net::Fd& socket, size_t zero_copy_bytes)
    : socket_(socket.get()), zero_copy_(socket, zero_copy_bytes, log_refusal_once) {}

bool StripeWriter::write() {
  check();
  while (has_unwritten()) {
    QueuedStripe& entry = queue_[written_];
    const size_t moved = write_some(entry);
    if (moved == 0) return false;
    entry.written += moved;
    if (entry.written < sizeof(StripeHeader) + entry.stripe.header.bytes) continue;
    bytes_ += entry.stripe.header.bytes;
    ++written_;
  }
  return true;
}

size_t StripeWriter::write_some(QueuedStripe& entry) {
  const Stripe& stripe = entry.stripe;
  auto parts = rest_of(stripe.header, {stripe.data, stripe.header.bytes}, entry.written);
  const uint64_t number = zero_copy_.sends();
  const size_t moved = bytes_moved(zero_copy_.send({.msg_iov = parts.data(), .msg_iovlen = parts.size()}));
  if (zero_copy_.sends() != number && entry.sends++ == 0) entry.first_send = static_cast<uint32_t>(number);
  return moved;
}

size_t StripeWriter::read() {
  thread_.check();
  const size_t receipts = read_receipts();
  while (const auto range = zero_copy_.take_confirmation()) confirm(*range);
  for (; acknowledged_ > 0 && queue_.front().confirmed == queue_.front().sends; --acknowledged_, --written_) {
    const Stripe& stripe = queue_.front().stripe;
    *stripe.unfinished_bytes -= stripe.header.bytes;
    queue_.pop_front();
  }
  return receipts;
}

void StripeWriter::check() const {
  thread_.check();
  if (socket_error_ && acknowledged_ < queue_.size()) std::rethrow_exception(socket_error_);
}

size_t StripeWriter::read_receipts() {
  size_t receipts = 0;
  try {
    std::array<char, 256> bytes{};
    while (!socket_error_) {
      const size_t moved = bytes_moved(recv(socket_, bytes.data(), bytes.size(), 0));
      if (moved == 0) break;
      receipts += moved;
    }
  } catch (const std::system_error&) {
    socket_error_ = std::current_exception();
  }
  if (receipts > written_ - acknowledged_) throw std::system_error(EPROTO, std::generic_category());
  acknowledged_ += receipts;
  return receipts;
}

void StripeWriter::confirm(net::ZeroCopy::Range range) {
  for (QueuedStripe& entry : queue_) {
    for (uint32_t i = 0; i < entry.sends; ++i) {
      if (entry.first_send + i - range.first <= range.last - range.first) ++entry.confirmed;
    }
  }
}

}  // namespace allsum::nccl
