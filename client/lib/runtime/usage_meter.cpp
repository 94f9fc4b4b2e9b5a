#include "client/lib/runtime/usage_meter.hpp"

#include <algorithm>
#include <utility>

#include "client/lib/core/pace.hpp"
#include "client/lib/runtime/observations.hpp"

namespace allsum::client {

using namespace std::chrono_literals;

UsageMeter::UsageMeter(const CoreSettings& settings, CallQueue& call_queue, Membership& membership)
    : settings_(settings),
      call_queue_(call_queue),
      membership_(membership),
      held_up_before_us_(observations().held_up_us) {}

void UsageMeter::tick(Time now) {
  if (now < due_ || !membership_.is_running()) return;
  due_ = now + 1s;
  measure();
  proto::Observations seen = observations();
  seen.held_up_us -= held_up_before_us_;
  // A process may hold hundreds of idle communicators. These repeat themselves only for reducers that are
  // new.
  if (seen == told_ && now - told_at_ < 30s) return;
  membership_.tell_reducers(told_ = seen);
  told_at_ = now;
}

void UsageMeter::measure() {
  PaceEvidence evidence{call_queue_.take_reading(), {}, settings_.world_size, membership_.hosts()};
  std::vector<CallMeter::PerReducer>& answers = evidence.calls.reducers;
  if (answers.empty()) return;
  const ReducerPeers& peers = membership_.peers();
  answers.resize(peers.size());
  bytes_.resize(peers.size());
  for (const proto::Schedule::Target& target : membership_.path().pool) {
    const ReducerPeer& peer = peers[target.slot];
    const Bytes now{peer.counters->bytes_sent, peer.counters->bytes_received};
    const Bytes before = std::exchange(bytes_[target.slot], now);
    const Bytes moved{now.sent - before.sent, now.received - before.received};
    const uint64_t lanes_mib = settings_.world_size * (moved.sent + moved.received) / target.lanes >> 20;
    evidence.reducers.push_back({peer.name, target.colocated, peer.colocated, moved.sent, moved.received,
                                 answers[target.slot],
                                 Duration(lanes_mib * (peer.report ? peer.report->cpu_ns_per_mib : 0))});
  }
  if (evidence.calls.bytes > 0) evidence.cpu_load = take_cpu_load();
  evidence.balances = settings_.balances;
  evidence.round_trip = membership_.path().round_trip;
  note_usage(judge_pace(std::move(evidence)));
  report_usage(run_socket_);
}

// The threads also serve the process's other communicators, so their time is compared with that of all calls.
double UsageMeter::take_cpu_load() {
  Duration busiest{};
  for (auto& [thread, before] : threads_) {
    const Duration busy = thread->busy_time();
    busiest = std::max(busiest, busy - std::exchange(before, busy));
  }
  const Duration moving = CallMeter::moving_in_process();
  return Seconds(busiest) / std::max(moving - std::exchange(moving_, moving), 1ns);
}

}  // namespace allsum::client
