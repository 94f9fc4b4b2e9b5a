#include "client/lib/combine/host_observer.hpp"

#include <algorithm>
#include <vector>

#include "client/lib/runtime/observations.hpp"
#include "common/net/clock.hpp"
#include "common/reduce/wire_codec.hpp"

namespace allsum::client {

// As at a reducer, a wait runs from when half the ranks are here, and is charged to the last.
void observe_arrival(const Team& team, uint64_t call) {
  const Time now = net::now();
  team.mine().announced_at[call % Segment::kInFlight].store(now, std::memory_order_relaxed);
  const std::span<Segment::RankState> states = team.segment.states();
  const auto has_come = [call](const Segment::RankState& state) { return state.announced >= call; };
  if (states.size() < 2 || static_cast<size_t>(std::ranges::count_if(states, has_come)) + 1 < states.size())
    return;
  std::vector<Time> times;
  for (const Segment::RankState& state : states)
    times.push_back(state.announced_at[call % Segment::kInFlight]);
  std::ranges::sort(times);
  if (const Time half = times[(times.size() - 1) / 2]; now - half >= std::chrono::milliseconds(1))
    note_held_up(half, now);
}

void observe_fold(const Team& team, const proto::Call& call, std::span<const std::byte* const> inputs,
                  const std::byte* result, size_t bytes) {
  const proto::WireFormat format = proto::Call{.dtype = call.dtype}.format();
  if (!reduce::has_non_finite(format, result, bytes)) return;
  const proto::Ranks senders = proto::ranks_where(
      inputs.size(), [&](size_t rank) { return reduce::has_non_finite(format, inputs[rank], bytes); });
  const uint64_t stamp = wall_clock_us() << 1 | (senders.size() == inputs.size() ? 1 : 0);
  for (const uint16_t rank : senders) {
    Segment::RankState& state = team.segment.states()[rank];
    if (state.non_finite_us != 0) continue;
    state.non_finite_call = call.number;
    state.non_finite_us = stamp;
  }
}

void collect_observations(const Team& team) {
  if (team.mine().non_finite_us == 0) return;
  const uint64_t call = team.mine().non_finite_call;
  const uint64_t stamp = team.mine().non_finite_us.exchange(0);
  note_non_finite({call, {}, stamp >> 1}, stamp % 2 == 1);
}

CallOnHost::CallOnHost() { count_calls_on_host(1); }

CallOnHost::~CallOnHost() { count_calls_on_host(-1); }

}  // namespace allsum::client
