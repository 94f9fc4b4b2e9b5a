// The sending end of one data socket. It belongs to whichever thread serves the socket, but may be inspected
// once that has stopped.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>

#include "client/nccl/fast_socket/wire.hpp"
#include "common/net/zero_copy.hpp"

namespace allsum::nccl {

struct Stripe {
  StripeHeader header;
  const std::byte* data;
  // Shared by the message's stripes. Each subtracts its size once the kernel has it and has released its
  // pages.
  std::atomic<size_t>* held_bytes;
};

class StripeWriter {
 public:
  // Stripes of at least `zero_copy_bytes` are sent without a copy; 0 means none.
  StripeWriter(const net::Fd& socket, size_t zero_copy_bytes);

  void add(const Stripe& stripe) { queue_.push_back({stripe}); }
  bool has_unwritten() const { return written_ < queue_.size(); }
  // False if the socket filled up first.
  bool write();
  // Takes in the kernel's notifications, and lets go of the stripes that it is done with.
  void release_written();

  uint64_t bytes() const { return bytes_; }
  const net::ZeroCopy& zero_copy() const { return zero_copy_; }

 private:
  struct QueuedStripe {
    Stripe stripe;
    size_t written = 0;  // with the header
    // The kernel numbers a socket's zero-copy sends, and those of one stripe are consecutive.
    uint32_t first_send = 0;
    uint32_t sends = 0;
    uint32_t confirmed = 0;
  };

  size_t write_some(QueuedStripe& entry);
  void confirm(net::ZeroCopy::Range range);

  net::ZeroCopy zero_copy_;
  std::deque<QueuedStripe> queue_;  // never moved, since the kernel may be reading a header in place
  size_t written_ = 0;              // stripes, from the front of the queue
  uint64_t bytes_ = 0;
};

}  // namespace allsum::nccl
