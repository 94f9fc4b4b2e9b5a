#include "server/core/registry.hpp"

#include <algorithm>

#include "common/base/text.hpp"
#include "proto/limits.hpp"

namespace allsum::server {
namespace {

using proto::Status;

constexpr size_t kEndedJobsKept = 256;

std::string problem_with(const proto::Join& join) {
  const auto outside = [](const char* what, uint64_t value, uint64_t least, uint64_t most) {
    return value >= least && value <= most
               ? ""
               : cat(what, " is ", value, "; the limits are ", least, " and ", most);
  };
  for (const std::string& problem : {
           outside("the length of the job's name", join.job.size(), 1, proto::kMaxJobName),
           outside("the length of the name that it is open as", join.open_as.size(), 0, proto::kMaxJobName),
           outside("the length of its launch's name", join.launch.size(), 0, proto::kMaxJobName),
           outside("the world size", join.world_size, 1, proto::kMaxRanks),
           outside("the rank", join.rank, 0, join.world_size - 1U),
           outside("the length of its own reducer's secret", join.own_reducer.secret.size(), 0,
                   proto::kMaxSecret),
           outside("the chunk size", join.chunk_bytes, proto::kMinChunkBytes, proto::kMaxChunkBytes),
           outside("the wire", static_cast<uint8_t>(join.wire), 0, proto::kWireNames.size() - 1),
           outside("the window", join.window, 1, UINT32_MAX),
           outside("the silence limit in ms", join.silence_ms, 1, UINT32_MAX),
           outside("the rank's incarnation", join.rank_incarnation, 1, UINT64_MAX),
       }) {
    if (!problem.empty()) return problem;
  }
  return {};
}

}  // namespace

void Registry::on_join(Peer& peer, const proto::Join& join, Time now) {
  thread_.check();
  if (draining_) {
    peer.send(proto::GoAway{});
    return peer.hang_up();
  }
  if (const std::string problem = problem_with(join); !problem.empty())
    return refuse(peer, {.reason = problem});
  // A started job that runs without this reducer asks again every few seconds, so its refusals are logged at
  // debug level.
  const LogLevel level = join.job_incarnation == 0 ? LogLevel::kWarning : LogLevel::kDebug;
  auto entry = find(join);
  if (entry == entries_.end()) {
    const auto ended = std::ranges::find(ended_jobs_, join.job_incarnation, &Job::Remains::job_incarnation);
    const auto grant = budget_.reserve(join, peer.encrypted());
    if (const auto* reason = std::get_if<std::string>(&grant)) {
      if (ended != ended_jobs_.end()) peer.send(ended->first_leave);
      return refuse(peer, {.reason = *reason}, level);
    }
    entry = entries_.emplace(std::piecewise_construct, std::tie(join.job),
                             std::tie(io_, budget_, self_, join, std::get<Grant>(grant), now));
    list_joiners();
    if (ended != ended_jobs_.end()) {
      entry->second.job.restore(*ended);
      ended_jobs_.erase(ended);
    }
  } else if (peer.encrypted()) {
    if (const std::string reason = budget_.cover_tls(entry->second.job.grant()); !reason.empty())
      return refuse(peer, {.reason = reason}, level);
  }
  add_peer(peer, entry, join, now);
  merge_forming_job(join);
}

Registry::Entries::iterator Registry::find(const proto::Join& join) {
  for (auto [entry, end] = entries_.equal_range(join.job); entry != end; ++entry) {
    const Job& job = entry->second.job;
    const bool knows_incarnation = join.rank < job.members().size() &&
                                   job.members()[join.rank].rank_incarnation == join.rank_incarnation;
    if (job.job_incarnation() != 0 && (job.job_incarnation() == join.job_incarnation || knows_incarnation))
      return entry;
  }
  return join.job_incarnation == 0 ? forming(join) : entries_.end();
}

Registry::Entries::iterator Registry::forming(const proto::Join& join) {
  for (auto [entry, end] = entries_.equal_range(join.job); entry != end; ++entry) {
    const Job& job = entry->second.job;
    if (job.job_incarnation() == 0 && !job.first_leave() && job.terms().attempt == join.attempt) return entry;
  }
  return entries_.end();
}

void Registry::add_peer(Peer& peer, Entries::iterator entry, const proto::Join& join, Time now) {
  JobEntry& state = entry->second;
  const std::optional<proto::Refusal> conflict = state.job.conflict_with(join, peer);
  if (conflict && state.job.job_incarnation() != 0) return refuse(peer, *conflict);

  state.peers.push_back(&peer);
  locations_[&peer] = {entry, join.rank};
  state.expected = std::max<size_t>(state.expected, join.world_size);
  if (!state.conflict) {
    state.conflict = conflict;
    state.waiting_since = now;
  }
  if (state.conflict) return;
  if (Peer* older = state.job.members()[join.rank].peer) disconnect(*older);
  state.job.add_member(peer, join, now);
}

// If the forming job of this name is the missing part of a started one, makes its ranks dial again.
void Registry::merge_forming_job(const proto::Join& join) {
  const auto fresh = forming(join);
  if (fresh == entries_.end()) return;
  for (auto [entry, end] = entries_.equal_range(join.job); entry != end; ++entry) {
    Job& job = entry->second.job;
    if (job.job_incarnation() == 0 || !job.claim_missing_ranks(fresh->second.job)) continue;
    for (Peer* peer : std::vector(fresh->second.peers)) disconnect(*peer);
    return;
  }
}

void Registry::on_message(Peer& peer, const proto::Message& message, Time now) {
  thread_.check();
  const auto found = locations_.find(&peer);
  if (found == locations_.end()) return;
  const auto [entry, rank] = found->second;
  // A rank that hangs up in order to dial again keeps this connection until the new one has joined, to show
  // that it is alive.
  const auto* leave = std::get_if<proto::Leave>(&message);
  const bool is_leaving = leave != nullptr && leave->status != Status::kInProgress;
  if (entry->second.conflict) {
    // Another reducer's refusal has reached this rank, so ours need not be delayed any longer.
    if (leave != nullptr) refuse_all(entry, *entry->second.conflict);
  } else if (const auto* invitation = std::get_if<proto::Invitation>(&message)) {
    pass_on(*invitation, entry->second.job);
  } else if (!entry->second.job.on_message(rank, message, now)) {
    refuse(peer, {.reason = "the worker sent a message that has no place in the protocol"});
  } else if (is_leaving) {
    disconnect(peer);
  }
}

void Registry::pass_on(const proto::Invitation& invitation, const Job& from) {
  for (auto& [name, entry] : entries_) {
    const proto::Join& terms = entry.job.terms();
    if (terms.is_joiner && terms.open_as == from.terms().open_as &&
        entry.job.job_incarnation() == invitation.joiner)
      entry.job.broadcast(invitation);
  }
}

void Registry::list_joiners() {
  std::map<std::string_view, std::vector<const Job*>> parties;
  for (const auto& [name, entry] : entries_) {
    const Job& job = entry.job;
    if (job.terms().is_joiner && job.job_incarnation() != 0 && job.has_all_ranks())
      parties[job.terms().open_as].push_back(&job);
  }
  for (auto& [name, entry] : entries_) {
    const proto::Join& terms = entry.job.terms();
    if (!terms.is_joiner && !terms.open_as.empty()) entry.job.set_joiners(parties[terms.open_as]);
  }
}

void Registry::tick(Time now) {
  thread_.check();
  list_joiners();
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (const auto refusal = due_refusal(entry, now)) {
      refuse_all(entry, *refusal);
      continue;
    }
    if (entry->second.conflict) continue;
    entry->second.job.tick(now);
    for (Peer* peer : entry->second.job.abandon_peers(now)) disconnect(*peer);
  }
}

// Why a forming job must be refused now, if it must.
std::optional<proto::Refusal> Registry::due_refusal(Entries::iterator entry, Time now) {
  const JobEntry& state = entry->second;
  const proto::Join& terms = state.job.terms();
  const Duration silence = std::chrono::milliseconds(terms.silence_ms);
  if (state.job.job_incarnation() != 0) return {};
  if (state.conflict) {
    // The delay is well within the silence limit, since these workers get no reports meanwhile. There is a
    // short one even when the count of ranks is full: a duplicate may have been counted in place of a rank
    // that is about to arrive.
    const Duration delay = state.peers.size() >= state.expected ? silence / 10 : silence * 3 / 4;
    return now - state.waiting_since >= delay ? state.conflict : std::nullopt;
  }
  if (terms.generation > 0 || now - state.waiting_since < 2 * silence) return {};
  for (auto [other, end] = entries_.equal_range(entry->first); other != end; ++other) {
    if (other->second.job.job_incarnation() != 0 && other->second.job.has_all_ranks()) {
      return mismatch(cat("two processes claim rank ", terms.shown_rank(), ": a job named ", quote(terms.job),
                          " is already running with all its ranks; give each job its own ALLSUM_JOB"),
                      {terms.rank});
    }
  }
  return {};
}

void Registry::drain() {
  thread_.check();
  draining_ = true;
  for (const auto& [name, entry] : entries_) {
    for (Peer* peer : entry.peers) peer->send(proto::GoAway{});
  }
}

void Registry::refuse(Peer& peer, const proto::Refusal& refusal, LogLevel level) {
  ++refusals_;
  io_.log(level, cat("refused ", peer.address(), ": ", refusal.reason));
  peer.send(refusal);
  disconnect(peer);
}

void Registry::refuse_all(Entries::iterator entry, proto::Refusal refusal) {
  // The refusal and the list of peers are copies, since the entry is erased with its last peer.
  refusal.reason = cat("job ", quote(entry->first), ": ", refusal.reason);
  for (Peer* peer : std::vector(entry->second.peers)) refuse(*peer, refusal);
}

void Registry::disconnect(Peer& peer) {
  on_closed(peer);
  peer.hang_up();
}

void Registry::on_closed(Peer& peer) {
  thread_.check();
  const auto location = locations_.extract(&peer);
  if (!location) return;
  const auto [entry, rank] = location.mapped();
  Job& job = entry->second.job;
  if (rank < job.members().size() && job.members()[rank].peer == &peer) job.remove_member(rank);
  std::erase(entry->second.peers, &peer);
  if (!entry->second.peers.empty()) return;

  if (const std::optional<Job::Remains> remains = job.remains()) {
    ended_jobs_.push_back(*remains);
    if (ended_jobs_.size() > kEndedJobsKept) ended_jobs_.pop_front();
  }
  past_view_changes_ += job.view_changes();
  budget_.release(job.grant());
  entries_.erase(entry);
}

void Registry::for_each_job(const std::function<void(const Job&)>& visit) const {
  for (const auto& [name, entry] : entries_) visit(entry.job);
}

uint64_t Registry::view_changes() const {
  uint64_t total = past_view_changes_;
  for_each_job([&total](const Job& job) { total += job.view_changes(); });
  return total;
}

}  // namespace allsum::server
