#include "client/nccl/fast_socket/sender.hpp"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <climits>
#include <cstring>
#include <utility>

#include "client/nccl/transfer.hpp"
#include "common/base/text.hpp"
#include "common/net/clock.hpp"
#include "common/net/socket.hpp"

namespace allsum::nccl {
namespace {

// A long message is striped in rounds of this much for each socket, and a round starts when a socket runs out
// of work. The kernel holds no more than this unsent either, so bytes are tied to a socket as late as
// possible.
constexpr size_t kRoundBytes = 256 << 10;
// If one flow carries a message in this time, the system calls for stripes and receipts cost more than they
// gain.
constexpr Seconds kQuickTransfer(1e-3);

// Up to this size, copying the header and payload into one buffer is cheaper than a gathering write.
constexpr size_t kJoinedBytes = 2 << 10;

// How long to wait for the kernel to release zero-copy pages: far longer than a working host holds a packet.
constexpr std::chrono::seconds kRecallLimit(5);

ssize_t send_header(int socket, const MessageHeader& header, std::span<const std::byte> payload,
                    size_t written) {
  if (written != 0 || payload.size() > kJoinedBytes) {
    auto parts = rest_of(header, payload, written);
    const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    return sendmsg(socket, &message, MSG_NOSIGNAL);
  }
  std::array<std::byte, sizeof header + kJoinedBytes> joined;
  std::memcpy(joined.data(), &header, sizeof header);
  std::ranges::copy(payload, joined.begin() + sizeof header);
  return send(socket, joined.data(), sizeof header + payload.size(), MSG_NOSIGNAL);
}

}  // namespace

Sender::Sender(std::vector<net::Fd> sockets, const NetSettings& settings)
    : NetComm(std::move(sockets), settings),
      flow_share_(without_port(peer())),
      striper_(data_socket_count()) {
  for (size_t index = 0; index < data_socket_count(); ++index) {
    const net::Fd& socket = data_socket(index);
    if (!net::set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kRoundBytes)) {
      log_refusal_once("TCP_NOTSENT_LOWAT", errno, "a flow that slows down is noticed later");
    }
    data_sockets_.push_back({StripeWriter(socket, settings.socket_tuning.zero_copy_bytes)});
  }
}

void Sender::start(const NetRequest& request) {
  if (request.bytes > kMaxMessageBytes) {
    throw NcclError(abi::Result::kInvalidArgument,
                    cat("a message of ", request.bytes, " bytes is over the limit of ", kMaxMessageBytes));
  }
  OutgoingMessage& message = messages_[slot(request.number)];
  message.spread = !goes_direct(request);
  write_control();
  ++(message.spread ? spread_messages_ : direct_messages_);
  if (!message.spread) return;
  flow_share_.begin_message();
  message.held_bytes = request.bytes;
  std::unique_lock lock(striping_);
  unassigned_.push_back(
      {{request.number, 0, static_cast<uint32_t>(request.bytes)}, request.data, &message.held_bytes});
  const SocketSet assigned = stripe_by_progress();
  lock.unlock();
  wake(assigned);
  serve_here();
}

bool Sender::goes_direct(const NetRequest& request) {
  if (request.bytes > settings().direct_bytes) return false;
  if (request.bytes <= kSmallMessageBytes) return true;
  // Bytes that wait on the control socket show that one flow does not keep up.
  int unsent = 0;
  return static_cast<double>(request.bytes) <= flow_rate_ * kQuickTransfer.count() &&
         control_done_ == request.number && ioctl(control().get(), SIOCOUTQNSD, &unsent) == 0 && unsent == 0;
}

std::optional<size_t> Sender::advance(const NetRequest& request) {
  write_control();
  const OutgoingMessage& message = messages_[slot(request.number)];
  if (message.spread) {
    read_receipts();
    serve_here();
  }
  if (request.number < control_done_ && message.held_bytes == 0 && message.receipts_due == 0) {
    if (message.spread) flow_share_.end_message();
    return request.bytes;
  }
  if (const std::exception_ptr failure = helper_failure()) std::rethrow_exception(failure);
  // A receiver that has everything may close.
  if (receipts_failure_ && message.receipts_due != 0) std::rethrow_exception(receipts_failure_);
  return std::nullopt;
}

void Sender::write_control() {
  while (control_done_ < posted()) {
    const NetRequest& next = request(control_done_);
    const bool spread = messages_[slot(control_done_)].spread;
    const MessageHeader header{static_cast<uint32_t>(next.bytes), spread ? 1U : 0U};
    const std::span<const std::byte> payload(next.data, spread ? 0 : next.bytes);
    const size_t moved = bytes_moved(send_header(control().get(), header, payload, control_written_));
    if (moved == 0) return;
    control_written_ += moved;
    if (control_written_ < sizeof header + payload.size()) continue;
    control_written_ = 0;
    ++control_done_;
  }
}

void Sender::read_receipts() {
  std::array<uint8_t, 256> bytes{};
  std::span<const uint8_t> receipts;
  try {
    if (!receipts_failure_)
      receipts = {bytes.data(), bytes_moved(recv(receipt_socket().get(), bytes.data(), bytes.size(), 0))};
  } catch (const std::system_error&) {
    receipts_failure_ = std::current_exception();
  }
  if (receipts.empty()) return;
  std::array<size_t, kMaxDataSockets> stripes{};
  std::unique_lock lock(striping_);
  for (const size_t index : receipts) {
    if (index >= data_socket_count() || data_sockets_[index].awaiting_receipt.empty())
      throw std::system_error(EPROTO, std::generic_category());
    --messages_[slot(data_sockets_[index].awaiting_receipt.front())].receipts_due;
    data_sockets_[index].awaiting_receipt.pop_front();
    ++stripes[index];
  }
  const Clock::time_point now = Clock::now();
  for (size_t index = 0; index < data_socket_count(); ++index) {
    if (stripes[index] != 0) striper_.delivered(index, stripes[index], now);
  }
  flow_rate_ = striper_.fastest_measured();
  const SocketSet assigned = stripe_by_progress();
  lock.unlock();
  wake(assigned);
}

void Sender::serve(size_t index) {
  DataSocket& socket = data_sockets_[index];
  do {
    SocketSet assigned = 0;
    {
      const std::lock_guard lock(striping_);
      socket.has_unwritten = socket.writer.has_unwritten() || !socket.inbox.empty();
      assigned = stripe_by_progress();
      for (const Stripe& stripe : socket.inbox) socket.writer.add(stripe);
      socket.inbox.clear();
    }
    wake(assigned & ~(SocketSet{1} << index));
  } while (socket.writer.has_unwritten() && socket.writer.write());
  socket.writer.release_written();
}

bool Sender::hand_to_kernel() {
  for (size_t index = 0; index < data_socket_count(); ++index)
    net::set_option(data_socket(index), IPPROTO_TCP, TCP_NOTSENT_LOWAT, INT_MAX);
  write_control();
  serve_here();
  const std::lock_guard lock(striping_);
  return control_done_ == posted() && unassigned_.empty() &&
         std::ranges::none_of(data_sockets_, &DataSocket::has_unwritten);
}

NetComm::SocketSet Sender::stripe_by_progress() {
  SocketSet assigned = 0;
  while (!unassigned_.empty()) {
    const Clock::time_point now = Clock::now();
    const size_t flows = flow_share_.of(data_socket_count());
    const auto shares =
        striper_.split(std::min<size_t>(unassigned_.front().header.bytes, kRoundBytes * flows), now, flows);
    bool wanted = false;
    for (size_t index = 0; index < data_socket_count(); ++index)
      wanted |= shares[index] != 0 && !data_sockets_[index].has_unwritten;
    if (!wanted) break;
    striper_.assign(shares, now);
    for (size_t index = 0; index < data_socket_count(); ++index) {
      if (shares[index] != 0) assigned |= cut_stripe(index, shares[index]);
    }
  }
  return assigned;
}

NetComm::SocketSet Sender::cut_stripe(size_t index, size_t bytes) {
  Stripe& rest = unassigned_.front();
  DataSocket& socket = data_sockets_[index];
  const auto taken = static_cast<uint32_t>(bytes);
  socket.inbox.emplace_back(rest).header.bytes = taken;
  socket.has_unwritten = true;
  socket.awaiting_receipt.push_back(rest.header.message);
  ++messages_[slot(rest.header.message)].receipts_due;
  rest.data += taken;
  rest.header.offset += taken;
  rest.header.bytes -= taken;
  if (rest.header.bytes == 0) unassigned_.pop_front();
  return SocketSet{1} << index;
}

void Sender::recall_zero_copy_pages() {
  net::PageRecall recall;
  for (const DataSocket& socket : data_sockets_) recall.add(socket.writer.zero_copy());
  recall.wait(net::now() + kRecallLimit);
}

std::string Sender::counters() const {
  uint64_t sends = 0;
  uint64_t confirmed = 0;
  uint64_t dropped = 0;
  std::string bytes;
  for (const DataSocket& socket : data_sockets_) {
    bytes += cat(bytes.empty() ? "" : ",", socket.writer.bytes());
    sends += socket.writer.zero_copy().sends();
    confirmed += socket.writer.zero_copy().confirmed();
    dropped += socket.writer.zero_copy().was_dropped() ? 1 : 0;
  }
  return cat("sent to ", peer(), ": spread_messages=", spread_messages_, " bytes_by_socket=", bytes,
             " zero_copy_sends=", sends, " zero_copy_confirmed=", confirmed, " zero_copy_dropped=", dropped,
             " direct_messages=", direct_messages_);
}

}  // namespace allsum::nccl
