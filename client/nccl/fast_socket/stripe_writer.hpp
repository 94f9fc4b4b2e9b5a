// The sending end of one data socket. It belongs to the socket's helper thread, but may be inspected once
// that has stopped.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <exception>

#include "client/nccl/fast_socket/wire.hpp"
#include "common/base/thread_checker.hpp"
#include "common/net/zero_copy.hpp"

namespace allsum::nccl {

struct Stripe {
  StripeHeader header;
  const std::byte* data;
  // Shared by the message's stripes. Each subtracts its size once it has its receipt and the kernel has
  // released its pages.
  std::atomic<size_t>* unfinished_bytes;
};

class StripeWriter {
 public:
  // Stripes of at least `zero_copy_bytes` are sent without a copy; 0 means none.
  StripeWriter(const net::Fd& socket, size_t zero_copy_bytes);

  void add(const Stripe& stripe) {
    thread_.check();
    queue_.push_back({stripe});
  }
  bool has_unwritten() const { return written_ < queue_.size(); }
  // False if the socket filled up first.
  bool write();
  // Takes in the receiver's receipts and the kernel's notifications. Returns the number of receipts.
  size_t read();
  // Throws if the socket has closed with a stripe undelivered. A receiver that has everything may close.
  void check() const;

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
  size_t read_receipts();
  void confirm(net::ZeroCopy::Range range);

  ThreadChecker thread_;
  int socket_;
  net::ZeroCopy zero_copy_;
  std::deque<QueuedStripe> queue_;  // never moved, since the kernel may be reading a header in place
  size_t written_ = 0;              // stripes, from the front of the queue
  size_t acknowledged_ = 0;
  std::exception_ptr socket_error_;
  uint64_t bytes_ = 0;
};

}  // namespace allsum::nccl
