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

// A long message is dealt in rounds of this much a lane, each when a lane runs out of work. The kernel holds
// no more than this unsent either, so bytes are tied to a socket as late as they can be.
constexpr size_t kRoundBytes = 256 << 10;
// The smallest piece that NCCL's own sockets cut.
constexpr size_t kLeastEvenPiece = 64 << 10;

// For a message this small, joining the two here costs less than having the kernel gather them.
constexpr size_t kJoinedBytes = 2 << 10;

// Far longer than a packet waits in a host that still works.
constexpr std::chrono::seconds kRecallLimit(5);

ssize_t send_record(int socket, const Record& record, std::span<const std::byte> payload, size_t written) {
  if (written != 0 || payload.size() > kJoinedBytes) {
    auto parts = rest_of(record, payload, written);
    const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    return sendmsg(socket, &message, MSG_NOSIGNAL);
  }
  std::array<std::byte, sizeof record + kJoinedBytes> joined;
  std::memcpy(joined.data(), &record, sizeof record);
  std::ranges::copy(payload, joined.begin() + sizeof record);
  return send(socket, joined.data(), sizeof record + payload.size(), MSG_NOSIGNAL);
}

}  // namespace

Sender::Sender(std::vector<net::Fd> sockets, const NetSettings& settings)
    : Connection(std::move(sockets), settings), balancer_(lanes()) {
  std::string ports;
  for (size_t lane = 0; lane < lanes(); ++lane) {
    const net::Fd& socket = lane_socket(lane);
    if (settings.balance && !net::set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kRoundBytes)) {
      notice_refusal("TCP_NOTSENT_LOWAT", errno, "a flow that slows down is noticed later");
    }
    lanes_.push_back({SendLane(socket, settings.socket_tuning.zero_copy_bytes)});
    ports += cat(lane == 0 ? "" : ",", net::to_endpoint(net::local_address(socket)).port);
  }
  log_info(cat("sending to ", peer(), ": data_ports=", ports));
}

void Sender::start(const Request& request) {
  if (request.bytes > kMaxMessageBytes) {
    throw Failure(abi::Result::kInvalidArgument,
                  cat("a message of ", request.bytes, " bytes is over the limit of ", kMaxMessageBytes));
  }
  write_control();
  if (!is_spread(request)) return;
  ++spread_messages_;
  std::atomic<size_t>& unfinished = unfinished_bytes_[slot(request.number)];
  unfinished = request.bytes;
  std::unique_lock lock(dealing_);
  undealt_.push_back({{request.number, 0, static_cast<uint32_t>(request.bytes)}, request.data, &unfinished});
  const LaneSet dealt = settings().balance ? deal_by_progress() : deal_evenly();
  lock.unlock();
  poke(dealt);
}

std::optional<size_t> Sender::advance(const Request& request) {
  write_control();
  if (request.number < recorded_ && unfinished_bytes_[slot(request.number)] == 0) return request.bytes;
  if (const std::exception_ptr failure = lane_failure()) std::rethrow_exception(failure);
  return std::nullopt;
}

void Sender::write_control() {
  while (recorded_ < posted()) {
    const Request& next = request(recorded_);
    const bool spread = is_spread(next);
    const Record record{static_cast<uint32_t>(next.bytes), spread ? 1U : 0U};
    const std::span<const std::byte> payload(next.data, spread ? 0 : next.bytes);
    const bool record_alone = !settings().inline_payload && record_written_ < sizeof record;
    const size_t moved = bytes_moved(
        send_record(control().get(), record, record_alone ? payload.first(0) : payload, record_written_));
    if (moved == 0) return;
    record_written_ += moved;
    if (record_written_ < sizeof record + payload.size()) continue;
    if (!spread) ++direct_messages_;
    if (!payload.empty() && settings().inline_payload) ++inline_messages_;
    record_written_ = 0;
    ++recorded_;
  }
}

void Sender::serve(size_t index) {
  Lane& lane = lanes_[index];
  size_t receipts = lane.io.read();
  lane.io.check();
  do {
    LaneSet dealt = 0;
    {
      const std::lock_guard lock(dealing_);
      lane.has_unwritten = lane.io.has_unwritten() || !lane.inbox.empty();
      if (settings().balance) {
        if (receipts != 0) balancer_.delivered(index, std::exchange(receipts, 0), Clock::now());
        dealt = deal_by_progress();
      }
      for (const Piece& piece : lane.inbox) lane.io.add(piece);
      lane.inbox.clear();
    }
    poke(dealt & ~(LaneSet{1} << index));
  } while (lane.io.has_unwritten() && lane.io.write());
}

Connection::LaneSet Sender::deal_by_progress() {
  LaneSet dealt = 0;
  while (!undealt_.empty()) {
    const Clock::time_point now = Clock::now();
    const auto shares =
        balancer_.split(std::min<size_t>(undealt_.front().header.bytes, kRoundBytes * lanes()), now);
    bool wanted = false;
    for (size_t lane = 0; lane < lanes(); ++lane) wanted |= shares[lane] != 0 && !lanes_[lane].has_unwritten;
    if (!wanted) break;
    balancer_.deal(shares, now);
    for (size_t lane = 0; lane < lanes(); ++lane) {
      if (shares[lane] != 0) dealt |= give(lane, shares[lane]);
    }
  }
  return dealt;
}

Connection::LaneSet Sender::deal_evenly() {
  const size_t share = (undealt_.front().header.bytes + lanes() - 1) / lanes();
  const size_t piece = std::max(kLeastEvenPiece, whole_lines(share + kLineBytes - 1));
  LaneSet dealt = 0;
  while (!undealt_.empty()) {
    dealt |= give(next_in_turn_++ % lanes(), std::min<size_t>(piece, undealt_.front().header.bytes));
  }
  return dealt;
}

Connection::LaneSet Sender::give(size_t lane, size_t bytes) {
  Piece& rest = undealt_.front();
  const auto taken = static_cast<uint32_t>(bytes);
  lanes_[lane].inbox.emplace_back(rest).header.bytes = taken;
  lanes_[lane].has_unwritten = true;
  rest.data += taken;
  rest.header.offset += taken;
  rest.header.bytes -= taken;
  if (rest.header.bytes == 0) undealt_.pop_front();
  return LaneSet{1} << lane;
}

void Sender::take_back_pages() {
  for (Lane& lane : lanes_) lane.io.zero_copy().recall();
  const Time deadline = net::now() + kRecallLimit;
  for (Lane& lane : lanes_) lane.io.zero_copy().await_return(deadline);
}

std::string Sender::counters() const {
  uint64_t sends = 0;
  uint64_t confirmed = 0;
  uint64_t dropped = 0;
  std::string bytes;
  for (const Lane& lane : lanes_) {
    bytes += cat(bytes.empty() ? "" : ",", lane.io.bytes());
    sends += lane.io.zero_copy().sends();
    confirmed += lane.io.zero_copy().confirmed();
    dropped += lane.io.zero_copy().was_dropped() ? 1 : 0;
  }
  return cat("sent to ", peer(), ": spread_messages=", spread_messages_, " bytes_by_socket=", bytes,
             " zero_copy_sends=", sends, " zero_copy_confirmed=", confirmed, " zero_copy_dropped=", dropped,
             " direct_messages=", direct_messages_, " inline_messages=", inline_messages_);
}

}  // namespace allsum::nccl
