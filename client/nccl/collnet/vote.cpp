#include "client/nccl/collnet/vote.hpp"

#include <poll.h>

#include <algorithm>
#include <cstring>

#include "client/nccl/collnet/wait.hpp"
#include "client/nccl/dialer.hpp"
#include "client/nccl/transfer.hpp"
#include "common/base/text.hpp"

namespace allsum::nccl {
namespace {

// A vote or a verdict: an objection's text, empty for none. It is small enough for any socket's buffer.
struct Ballot {
  std::array<char, 768> text{};
  size_t received = 0;
};

void send_ballot(const net::Fd& socket, const Objection& objection) {
  Ballot ballot;
  if (objection) objection->copy(ballot.text.data(), ballot.text.size() - 1);
  // If the send fails, the other end counts the missing ballot as an objection.
  send(socket.get(), ballot.text.data(), ballot.text.size(), MSG_NOSIGNAL);
}

// True once the ballot is complete. Throws if the socket closes first.
bool read_more(const net::Fd& socket, Ballot& ballot) {
  const size_t missing = ballot.text.size() - ballot.received;
  if (missing != 0)
    ballot.received += bytes_moved(recv(socket.get(), &ballot.text[ballot.received], missing, 0));
  return ballot.received == ballot.text.size();
}

Objection objection_in(const Ballot& ballot) {
  const std::string_view text(ballot.text.data(), strnlen(ballot.text.data(), ballot.text.size()));
  return text.empty() ? Objection() : printable(text);
}

bool has_hung_up(const net::Fd& socket) {
  pollfd state{socket.get(), POLLRDHUP, 0};
  return poll(&state, 1, 0) > 0;
}

std::string name_of(const MemberHandle& member) {
  return "the node at " + net::to_endpoint(member.handle.address()).host;
}

Objection count_votes(Listener& listener, std::span<const MemberHandle> voters, Objection verdict,
                      Seconds limit) {
  std::vector<net::Fd>& sockets = listener.sockets();
  std::vector<Ballot> ballots(voters.size());
  const auto has_voted = [&](size_t i) { return ballots[i].received == ballots[i].text.size(); };
  const auto has_left = [&](size_t i) { return i < sockets.size() && sockets[i] && has_hung_up(sockets[i]); };
  // Wait for every member even after an objection, so that all of them can be told the reason.
  wait_until(Clock::now(), limit, [&] {
    listener.advance();
    bool all = true;
    for (size_t i = 0; i < voters.size(); ++i) {
      all &= i < sockets.size() && sockets[i] && (has_left(i) || read_more(sockets[i], ballots[i]));
    }
    return all;
  });
  for (size_t i = 0; i < voters.size() && !verdict; ++i) {
    verdict = has_voted(i) && !has_left(i) ? objection_in(ballots[i]) : name_of(voters[i]) + " did not vote";
  }
  for (const net::Fd& socket : sockets) {
    if (socket) send_ballot(socket, verdict);
  }
  return verdict;
}

Objection vote_and_await_verdict(const GroupMember& self, std::span<const MemberHandle> members, size_t place,
                                 const Objection& own, Seconds limit) {
  const Clock::time_point start = Clock::now();
  Dialer dialer(self.device, members.front().handle, place - 1, place - 1, members.size() - 1, limit);
  const net::Fd& socket = dialer.sockets().front();
  Ballot verdict;
  if (wait_until(start, limit, [&] { return dialer.advance(); })) {
    send_ballot(socket, own);
    if (wait_until(start, limit, [&] { return read_more(socket, verdict); })) return objection_in(verdict);
  }
  return name_of(members.front()) + " gave no verdict";
}

}  // namespace

size_t place_among(std::span<const MemberHandle> members, const GroupMember& self) {
  const auto found = std::ranges::find(members, self.handle.group, &MemberHandle::group);
  if (found == members.end()) throw std::invalid_argument("this node's handle is not among the group's");
  return static_cast<size_t>(found - members.begin());
}

Objection vote(GroupMember& self, std::span<const MemberHandle> members, const Objection& own, Seconds limit,
               Seconds grace) {
  const size_t place = place_among(members, self);
  Objection own_with_name = own ? cat(name_of(self.handle), " says: ", *own) : Objection();
  try {
    if (place == 0) return count_votes(*self.listener, members.subspan(1), own_with_name, limit);
    return vote_and_await_verdict(self, members, place, own_with_name, limit + grace);
  } catch (const std::exception& error) {
    return own_with_name ? own_with_name
                         : cat("the vote at ", name_of(members.front()), " broke off: ", error.what());
  }
}

}  // namespace allsum::nccl
