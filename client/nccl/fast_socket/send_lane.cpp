#include "client/nccl/fast_socket/send_lane.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <ctime>
#include <system_error>
// After <ctime>, which it needs and does not include.
#include <linux/errqueue.h>

#include "client/nccl/report.hpp"
#include "client/nccl/transfer.hpp"
#include "common/net/socket.hpp"

namespace allsum::nccl {

SendLane::SendLane(const net::Fd& socket, size_t zero_copy_bytes)
    : socket_(socket.get()), zero_copy_bytes_(zero_copy_bytes) {
  if (zero_copy_bytes_ != 0 && !net::set_option(socket, SOL_SOCKET, SO_ZEROCOPY, 1)) {
    notice_refusal("SO_ZEROCOPY", errno, "sends are copied");
    drop_zero_copy();
  }
}

bool SendLane::write() {
  check();
  while (has_unwritten()) {
    Entry& entry = entries_[written_];
    const size_t moved = write_some(entry);
    if (moved == 0) return false;
    entry.written += moved;
    if (entry.written < sizeof(PieceHeader) + entry.piece.header.bytes) continue;
    counters_.bytes += entry.piece.header.bytes;
    ++written_;
  }
  return true;
}

size_t SendLane::write_some(Entry& entry) {
  const Piece& piece = entry.piece;
  const auto send_with = [&](int flags) {
    return send_rest(socket_, piece.header, {piece.data, piece.header.bytes}, entry.written, flags);
  };
  if (zero_copy_bytes_ == 0 || piece.header.bytes < zero_copy_bytes_ || entry.must_copy) {
    return bytes_moved(send_with(0));
  }
  const ssize_t result = send_with(MSG_ZEROCOPY);
  if (result > 0) {
    if (entry.sends++ == 0) entry.first_send = static_cast<uint32_t>(counters_.zero_copy_sends);
    ++counters_.zero_copy_sends;
  } else if (const int error = errno; error == ENOBUFS) {
    // The allowance for pinned pages is used up, and comes back as earlier sends finish.
    notice_refusal("to pin more pages", error, "sends beyond `ulimit -l` are copied");
    entry.must_copy = true;
    return bytes_moved(send_with(0));
  } else if (error == EFAULT || error == EINVAL || error == EOPNOTSUPP || error == ENOMEM) {
    notice_refusal("MSG_ZEROCOPY", error, "sends are copied");
    drop_zero_copy();
    return bytes_moved(send_with(0));
  }
  return bytes_moved(result);
}

size_t SendLane::read() {
  const size_t receipts = read_receipts();
  read_notifications();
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

void SendLane::read_notifications() {
  while (counters_.zero_copy_confirmed < counters_.zero_copy_sends) {
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(sock_extended_err) + sizeof(sockaddr_in6))> space{};
    msghdr message{.msg_control = space.data(), .msg_controllen = space.size()};
    if (recvmsg(socket_, &message, MSG_ERRQUEUE) < 0) return;
    const cmsghdr* part = CMSG_FIRSTHDR(&message);
    if (part == nullptr) continue;
    sock_extended_err notification{};
    std::memcpy(&notification, CMSG_DATA(part), sizeof notification);
    if (notification.ee_origin != SO_EE_ORIGIN_ZEROCOPY) continue;
    confirm(notification.ee_info, notification.ee_data);
    // Loopback and cards that cannot gather make the kernel copy after all, at a higher cost than a plain
    // send.
    if ((notification.ee_code & SO_EE_CODE_ZEROCOPY_COPIED) != 0) drop_zero_copy();
  }
}

// Ranges can come out of order, and the numbers wrap.
void SendLane::confirm(uint32_t first, uint32_t last) {
  counters_.zero_copy_confirmed += last - first + 1;
  for (Entry& entry : entries_) {
    for (uint32_t i = 0; i < entry.sends; ++i) {
      if (entry.first_send + i - first <= last - first) ++entry.confirmed;
    }
  }
}

void SendLane::drop_zero_copy() {
  zero_copy_bytes_ = 0;
  counters_.zero_copy_dropped = 1;
}

}  // namespace allsum::nccl
