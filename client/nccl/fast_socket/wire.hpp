// What a Fast Socket connection carries. It is one way, over a control socket, a receipt socket and some data
// sockets.
//
// Every message has a MessageHeader on the control socket, and a direct message's payload follows it there.
// Any other is cut into stripes, each a StripeHeader and its bytes on a data socket. The receiver answers
// each stripe with a receipt: one byte, the data socket's index. Receipts show the sender each socket's true
// progress, which the kernel's buffers would hide. They have a socket to themselves because a byte that
// reaches an ended process resets its socket, which drops whatever that still had to send.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace allsum::nccl {

static_assert(std::endian::native == std::endian::little, "integers go on the wire as they lie in memory");

// In NCCL's LL and LL128 protocols the GPU does not wait for a receive to finish. It takes a line's data as
// soon as it sees the flag at the line's end. So no line may be split between two stripes, or between two
// calls of memcpy, which does not write in order.
constexpr size_t kLineBytes = 128;
constexpr size_t whole_lines(size_t bytes) { return bytes - bytes % kLineBytes; }

constexpr size_t kFirstDataSocket = 2;
// A message of up to this size would be one stripe, and is all latency.
constexpr size_t kSmallMessageBytes = 16 << 10;

struct MessageHeader {
  uint32_t bytes;
  uint32_t spread;  // 1 if the payload comes in stripes
};
static_assert(sizeof(MessageHeader) == 8);

struct StripeHeader {
  uint64_t message;  // counted from 0 over all of the connection's messages
  uint32_t offset;
  uint32_t bytes;
};
static_assert(sizeof(StripeHeader) == 16);

}  // namespace allsum::nccl
