#include "client/nccl/collnet/race.hpp"

#include <cmath>
#include <cstring>

#include "client/nccl/collnet/wait.hpp"
#include "client/nccl/dialer.hpp"
#include "client/nccl/fast_socket/open_comm.hpp"
#include "client/nccl/fast_socket/receiver.hpp"
#include "client/nccl/fast_socket/sender.hpp"
#include "common/base/link_model.hpp"
#include "common/base/rate_probe.hpp"
#include "common/host/abstract_socket.hpp"

namespace allsum::nccl {
namespace {

struct Race {
  Seconds round;
  double least_gain;  // more than such rounds may be off
};
// A close result gets a longer race, which also gives liballsum time to fit itself to the pool.
constexpr std::array kRaces = {Race{Seconds(0.1), 1.25}, Race{Seconds(0.4), kGainForVote}};

void require_in_time(bool done, const char* what) {
  if (!done) throw std::runtime_error(cat("gave up waiting for ", what));
}

constexpr size_t kPieceBytes = 1 << 20;

// Fast Socket to the next member and from the previous one, as NCCL's ring would have them. It has a
// connection for each channel, so this one takes all the flows that it can.
class RingLinks {
 public:
  RingLinks(GroupMember& self, std::span<const MemberHandle> members, size_t place, Seconds limit)
      : members_(members.size()), limit_(limit) {
    const size_t count = kFirstDataSocket + kMaxDataSockets;
    Dialer dialer(self.device, members[(place + 1) % members_].link_handle, 0, count - 1, count, limit);
    require_in_time(wait_until(Clock::now(), limit, [&] { return dialer.advance(); }), "the next node");
    require_in_time(wait_until(Clock::now(), limit, [&] { return self.link_listener->advance(); }),
                    "the previous node");
    ends_[0] = open_connection<Sender>(std::move(dialer.sockets()));
    ends_[1] = open_connection<Receiver>(std::move(self.link_listener->sockets()));
  }

  // Of all members' values. It is also a barrier.
  double largest(double value) {
    std::byte* const out = &memory_[kProbePieces * kPieceBytes];
    for (size_t hop = 1; hop < members_; ++hop) {
      std::memcpy(out, &value, sizeof value);
      transfer(sizeof value);
      double theirs = 0;
      std::memcpy(&theirs, memory_.data(), sizeof theirs);
      value = std::max(value, theirs);
    }
    return value;
  }

  Seconds time_round(size_t bytes) {
    const Clock::time_point start = Clock::now();
    transfer(bytes);
    return Seconds(largest(Seconds(Clock::now() - start).count()));
  }

 private:
  // Sends that much from the memory's last piece, and receives as much into the others.
  void transfer(size_t bytes) {
    const size_t piece = std::min(bytes, kPieceBytes);
    std::array unposted = {bytes / piece, bytes / piece};
    std::array<std::deque<NetRequest*>, 2> in_flight;
    const auto finish_one = [&] {
      bool finished = false;
      for (size_t end = 0; end < ends_.size(); ++end) {
        for (; unposted[end] > 0 && in_flight[end].size() < kProbePieces; --unposted[end]) {
          const size_t slot = end == 0 ? kProbePieces : (unposted[end] - 1) % kProbePieces;
          in_flight[end].push_back(ends_[end]->post(&memory_[slot * kPieceBytes], piece));
        }
        if (in_flight[end].empty() || !ends_[end]->test(*in_flight[end].front())) continue;
        in_flight[end].pop_front();
        finished = true;
      }
      return finished;
    };
    while (unposted[0] + unposted[1] + in_flight[0].size() + in_flight[1].size() != 0)
      require_in_time(wait_until(Clock::now(), limit_, finish_one, std::chrono::microseconds(20)),
                      "the links");
  }

  size_t members_;
  Seconds limit_;
  std::vector<std::byte> memory_{(kProbePieces + 1) * kPieceBytes, std::byte{1}};
  std::array<OpenComm, 2> ends_;
};

// With hybrid sharding each GPU of a node is in a group of its own, and they would measure one another's
// traffic. So groups take turns. Each waits at its first member's node alone, which cannot deadlock.
net::Fd take_turn(Seconds limit) {
  net::Fd turn = host::datagram_socket();
  wait_until(Clock::now(), limit,
             [&] { return host::claim_name(turn, "allsum-nccl-race") || errno != EADDRINUSE; });
  return turn;
}

std::string format_rate(double bytes_per_second) {
  return cat(std::llround(bytes_per_second * 8e-6), " Mbit/s");
}

}  // namespace

Objection race_the_ring(allsum_comm* comm, GroupMember& self, std::span<const MemberHandle> members,
                        size_t place, Seconds limit) {
  RingLinks links(self, members, place, limit);
  const size_t in_flight = size_t{std::ranges::min(members, {}, &MemberHandle::mib_in_flight).mib_in_flight}
                           << 20;
  const net::Fd turn = place == 0 ? take_turn(limit * 3 / 4) : net::Fd();
  std::string figures;
  double link = 0;
  for (const auto [round, least_gain] : kRaces) {
    links.largest(0);
    link = std::max(link, probe_rate(round, [&](size_t bytes) { return links.time_round(bytes); }));
    double pool = 0;
    if (allsum_comm_measure(comm, link, in_flight, round.count(), &pool) != ALLSUM_OK)
      throw std::runtime_error(allsum_last_error());
    const double ring = link / ring_link_times(static_cast<double>(members.size()));
    figures = cat("the reducers sum ", format_rate(pool), ", and a ring of ", members.size(),
                  " nodes would sum ", format_rate(ring), " on links that carry ", format_rate(link));
    if (pool < least_gain * ring) continue;
    log_info(figures);
    return {};
  }
  return figures + "; `allsum plan` sizes a pool";
}

}  // namespace allsum::nccl
