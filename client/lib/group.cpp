#include "client/lib/group.hpp"

#include <algorithm>
#include <thread>

#include "common/base/random.hpp"

namespace allsum::client {

bool Group::start() {
  if (!world_.wait_until_started()) return false;
  if (!world_.shares_hosts()) return true;
  std::optional<Team> team = form_team(world_);
  if (!team) return !world_.call_queue().is_setting_up();
  combiner_.emplace(world_, std::move(*team));
  has_combiner_ = true;
  if (is_exiting_) combiner_->begin_exit();
  return combiner_->has_started();
}

Roster& Group::door() {
  if (uses_pool()) return world_.roster();
  if (!door_) {
    RuntimeSettings settings = world_.settings();
    settings.rank_incarnation = random_id();
    settings.attempt = combiner_->nonce();
    settings.settles = false;
    settings.join_timeout = std::chrono::years(10);  // the calls do not depend on it
    door_.emplace(std::move(settings)).call_queue().carry_only_markers();
    has_door_ = true;
    door_->is_starting(std::chrono::milliseconds(200));  // so that a joiner that waits is seen at once
  }
  return door_->roster();
}

void Group::exclude(const proto::Ranks& ranks) {
  if (!uses_pool()) return combiner_->exclude(ranks);
  Roster& roster = world_.roster();
  roster.report({excluded(ranks, settings()), true});
  // A ballot in the present view could meet a call that these ranks have sent, and count as a mismatch.
  while (!without(ranks, roster.departed()).empty() && !roster.ending())
    std::this_thread::sleep_for(std::chrono::microseconds(200));
}

void Group::close() {
  combiner_ ? combiner_->close() : world_.close();
  if (door_) door_->close();
}

void Group::begin_exit() {
  is_exiting_ = true;
  if (has_door_) door_->begin_exit();
  has_combiner_ ? combiner_->begin_exit() : world_.begin_exit();
}

void Group::wait_until_stopped() const {
  has_combiner_ ? combiner_->wait_until_stopped() : world_.wait_until_stopped();
  if (has_door_) door_->wait_until_stopped();
}

size_t Group::communicators() const {
  return (has_door_ ? 2 : 1) + (has_combiner_ ? combiner_->rails().size() : 0);
}

const Outcomes& Group::outcomes() const {
  if (combiner_) return *combiner_;
  return world_.call_queue();
}

allsum_counters Group::counters() const {
  const std::vector<allsum_reducer_counters> reducers = reducer_counters();
  allsum_counters result{
      .calls = outcomes().finished_calls(),
      .failovers = world_.counters().failovers,
      .rejoins = world_.counters().rejoins,
      .reducers = static_cast<int>(reducers.size()),
      .reducers_in_use = static_cast<int>(std::ranges::count(reducers, 1, &allsum_reducer_counters::in_use)),
      .hosts = combiner_ ? combiner_->hosts() : settings().world_size};
  for (const Communicator* carrier : carriers()) {
    const CommCounters& own = carrier->counters();
    result.bytes_sent += own.total(&CommCounters::PerReducer::bytes_sent);
    result.bytes_received += own.total(&CommCounters::PerReducer::bytes_received);
    result.zero_bytes_skipped += own.zero_bytes_skipped;
    result.failovers = std::max<uint64_t>(result.failovers, own.failovers);
    result.rejoins = std::max<uint64_t>(result.rejoins, own.rejoins);
    result.chunks_replayed += own.chunks_replayed;
    result.partial_chunks_dropped += own.partial_chunks_dropped;
    result.zero_copy_sends += own.zero_copy_sends;
    result.sends += own.writes;
    result.receives += own.reads;
  }
  return result;
}

// The world's list, with the bytes of the carriers.
std::vector<allsum_reducer_counters> Group::reducer_counters() const {
  std::vector<allsum_reducer_counters> reducers;
  for (const CommCounters::Listed& listed : world_.counters().listing())
    reducers.push_back(
        {.address = listed.name, .in_use = listed.counters->in_use && uses_pool() ? 1 : 0, .id = listed.id});
  for (const Communicator* carrier : carriers()) {
    for (const CommCounters::Listed& listed : carrier->counters().listing()) {
      auto same = std::ranges::find(reducers, listed.id, &allsum_reducer_counters::id);
      // Where `allsum run` starts each rank, a rail has own reducers that the world lacks.
      if (same == reducers.end() && listed.counters->bytes_sent + listed.counters->bytes_received == 0)
        continue;
      if (same == reducers.end()) same = reducers.insert(same, {.address = listed.name, .id = listed.id});
      same->bytes_sent += listed.counters->bytes_sent;
      same->bytes_received += listed.counters->bytes_received;
    }
  }
  return reducers;
}

}  // namespace allsum::client
