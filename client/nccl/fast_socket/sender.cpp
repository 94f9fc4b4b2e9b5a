#include "client/nccl/fast_socket/sender.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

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
// The smallest stripe that NCCL's own sockets cut.
constexpr size_t kMinEvenStripe = 64 << 10;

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
    : NetComm(std::move(sockets), settings), striper_(data_socket_count()) {
  std::string ports;
  for (size_t index = 0; index < data_socket_count(); ++index) {
    const net::Fd& socket = data_socket(index);
    if (settings.balance && !net::set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kRoundBytes)) {
      log_refusal_once("TCP_NOTSENT_LOWAT", errno, "a flow that slows down is noticed later");
    }
    data_sockets_.push_back({StripeWriter(socket, settings.socket_tuning.zero_copy_bytes)});
    ports += cat(index == 0 ? "" : ",", net::to_endpoint(net::local_address(socket)).port);
  }
  log_info(cat("sending to ", peer(), ": data_ports=", ports));
}

void Sender::start(const NetRequest& request) {
  if (request.bytes > kMaxMessageBytes) {
    throw NcclError(abi::Result::kInvalidArgument,
                    cat("a message of ", request.bytes, " bytes is over the limit of ", kMaxMessageBytes));
  }
  write_control();
  if (!is_spread(request)) return;
  ++spread_messages_;
  std::atomic<size_t>& unfinished = unfinished_bytes_[slot(request.number)];
  unfinished = request.bytes;
  std::unique_lock lock(striping_);
  unassigned_.push_back(
      {{request.number, 0, static_cast<uint32_t>(request.bytes)}, request.data, &unfinished});
  const SocketSet assigned = settings().balance ? stripe_by_progress() : stripe_evenly();
  lock.unlock();
  wake(assigned);
}

std::optional<size_t> Sender::advance(const NetRequest& request) {
  write_control();
  if (request.number < control_done_ && unfinished_bytes_[slot(request.number)] == 0) return request.bytes;
  if (const std::exception_ptr failure = helper_failure()) std::rethrow_exception(failure);
  return std::nullopt;
}

void Sender::write_control() {
  while (control_done_ < posted()) {
    const NetRequest& next = request(control_done_);
    const bool spread = is_spread(next);
    const MessageHeader header{static_cast<uint32_t>(next.bytes), spread ? 1U : 0U};
    const std::span<const std::byte> payload(next.data, spread ? 0 : next.bytes);
    const bool header_alone = !settings().inline_payload && control_written_ < sizeof header;
    const size_t moved = bytes_moved(
        send_header(control().get(), header, header_alone ? payload.first(0) : payload, control_written_));
    if (moved == 0) return;
    control_written_ += moved;
    if (control_written_ < sizeof header + payload.size()) continue;
    if (!spread) ++direct_messages_;
    if (!payload.empty() && settings().inline_payload) ++inline_messages_;
    control_written_ = 0;
    ++control_done_;
  }
}

void Sender::serve(size_t index) {
  DataSocket& socket = data_sockets_[index];
  size_t receipts = socket.writer.read();
  socket.writer.check();
  do {
    SocketSet assigned = 0;
    {
      const std::lock_guard lock(striping_);
      socket.has_unwritten = socket.writer.has_unwritten() || !socket.inbox.empty();
      if (settings().balance) {
        if (receipts != 0) striper_.delivered(index, std::exchange(receipts, 0), Clock::now());
        assigned = stripe_by_progress();
      }
      for (const Stripe& stripe : socket.inbox) socket.writer.add(stripe);
      socket.inbox.clear();
    }
    wake(assigned & ~(SocketSet{1} << index));
  } while (socket.writer.has_unwritten() && socket.writer.write());
}

NetComm::SocketSet Sender::stripe_by_progress() {
  SocketSet assigned = 0;
  while (!unassigned_.empty()) {
    const Clock::time_point now = Clock::now();
    const auto shares = striper_.split(
        std::min<size_t>(unassigned_.front().header.bytes, kRoundBytes * data_socket_count()), now);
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

NetComm::SocketSet Sender::stripe_evenly() {
  const size_t share = (unassigned_.front().header.bytes + data_socket_count() - 1) / data_socket_count();
  const size_t stripe = std::max(kMinEvenStripe, whole_lines(share + kLineBytes - 1));
  SocketSet assigned = 0;
  while (!unassigned_.empty()) {
    assigned |= cut_stripe(next_in_turn_++ % data_socket_count(),
                           std::min<size_t>(stripe, unassigned_.front().header.bytes));
  }
  return assigned;
}

NetComm::SocketSet Sender::cut_stripe(size_t index, size_t bytes) {
  Stripe& rest = unassigned_.front();
  const auto taken = static_cast<uint32_t>(bytes);
  data_sockets_[index].inbox.emplace_back(rest).header.bytes = taken;
  data_sockets_[index].has_unwritten = true;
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
             " direct_messages=", direct_messages_, " inline_messages=", inline_messages_);
}

}  // namespace allsum::nccl
