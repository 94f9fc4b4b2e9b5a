#include "client/nccl/fast_socket/send_lane.hpp"

#include <sys/socket.h>

#include <array>
#include <system_error>

#include "client/nccl/report.hpp"
#include "client/nccl/transfer.hpp"

namespace allsum::nccl {

SendLane::SendLane(const net::Fd& socket, size_t zero_copy_bytes)
    : socket_(socket.get()), zero_copy_(socket, zero_copy_bytes, notice_refusal) {}

bool SendLane::write() {
  check();
  while (has_unwritten()) {
    Entry& entry = entries_[written_];
    const size_t moved = write_some(entry);
    if (moved == 0) return false;
    entry.written += moved;
    if (entry.written < sizeof(PieceHeader) + entry.piece.header.bytes) continue;
    bytes_ += entry.piece.header.bytes;
    ++written_;
  }
  return true;
}

size_t SendLane::write_some(Entry& entry) {
  const Piece& piece = entry.piece;
  auto parts = rest_of(piece.header, {piece.data, piece.header.bytes}, entry.written);
  const uint64_t number = zero_copy_.sends();
  const size_t moved = bytes_moved(zero_copy_.send({.msg_iov = parts.data(), .msg_iovlen = parts.size()}));
  if (zero_copy_.sends() != number && entry.sends++ == 0) entry.first_send = static_cast<uint32_t>(number);
  return moved;
}

size_t SendLane::read() {
  const size_t receipts = read_receipts();
  while (const auto range = zero_copy_.take_confirmation()) confirm(*range);
  for (; receipted_ > 0 && entries_.front().confirmed == entries_.front().sends; --receipted_, --written_) {
    const Piece& piece = entries_.front().piece;
    *piece.unfinished_bytes -= piece.header.bytes;
    entries_.pop_front();
  }
  return receipts;
}

void SendLane::check() const {
  if (ended_ && receipted_ < entries_.size()) std::rethrow_exception(ended_);
}

size_t SendLane::read_receipts() {
  size_t receipts = 0;
  try {
    std::array<char, 256> bytes{};
    while (!ended_) {
      const size_t moved = bytes_moved(recv(socket_, bytes.data(), bytes.size(), 0));
      if (moved == 0) break;
      receipts += moved;
    }
  } catch (const std::system_error&) {
    ended_ = std::current_exception();
  }
  if (receipts > written_ - receipted_) throw std::system_error(EPROTO, std::generic_category());
  receipted_ += receipts;
  return receipts;
}

void SendLane::confirm(net::ZeroCopy::Range range) {
  for (Entry& entry : entries_) {
    for (uint32_t i = 0; i < entry.sends; ++i) {
      if (entry.first_send + i - range.first <= range.last - range.first) ++entry.confirmed;
    }
  }
}

}  // namespace allsum::nccl
