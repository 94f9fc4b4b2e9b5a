#include "client/nccl/fast_socket/stripe_writer.hpp"

#include <sys/socket.h>

#include "client/nccl/report.hpp"
#include "client/nccl/transfer.hpp"

namespace allsum::nccl {

StripeWriter::StripeWriter(const net::Fd& socket, size_t zero_copy_bytes)
    : zero_copy_(socket, zero_copy_bytes, log_refusal_once) {}

bool StripeWriter::write() {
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

void StripeWriter::release_written() {
  while (const auto range = zero_copy_.take_confirmation()) confirm(*range);
  for (; written_ > 0 && queue_.front().confirmed == queue_.front().sends; --written_) {
    const Stripe& stripe = queue_.front().stripe;
    *stripe.held_bytes -= stripe.header.bytes;
    queue_.pop_front();
  }
}

void StripeWriter::confirm(net::ZeroCopy::Range range) {
  for (QueuedStripe& entry : queue_) {
    for (uint32_t i = 0; i < entry.sends; ++i) {
      if (entry.first_send + i - range.first <= range.last - range.first) ++entry.confirmed;
    }
  }
}

}  // namespace allsum::nccl
