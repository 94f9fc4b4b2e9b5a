#include "server/core/job.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "common/base/text.hpp"
#include "proto/limits.hpp"
#include "server/core/job_stats.hpp"

namespace allsum::server {
namespace {

// The interval between reports while a rank's connection is closed. Workers believe that a rank has ended
// only when a second report confirms it, and must know within 2 s.
constexpr Duration kLostRankReportInterval = std::chrono::milliseconds(300);
// A silent rank's connection is kept for this many silence limits after the other ranks have given up on it.
constexpr int kSilencesKept = 3;

// A digest of the ranks' incarnations. One that `members` lacks is taken from `spares`.
uint64_t digest_of(const std::vector<Job::Member>& members, const std::vector<Job::Member>& spares) {
  uint64_t digest = 0;
  for (size_t rank = 0; rank < members.size(); ++rank) {
    digest = proto::mix(digest, members[rank].rank_incarnation != 0 ? members[rank].rank_incarnation
                                                                    : spares[rank].rank_incarnation);
  }
  return digest | 1;
}

}  // namespace

Job::Job(ControlIo& io, Budget& budget, proto::ReducerId self, proto::Join first, const Grant& grant)
    : io_(io),
      budget_(budget),
      self_(self),
      terms_(std::move(first)),
      grant_(grant),
      stats_(std::make_shared<JobStats>(terms_.world_size)),
      job_incarnation_(terms_.job_incarnation),
      members_(terms_.world_size) {}

Job::~Job() {
  if (session_ != 0) io_.retire_session(session_);
}

proto::Ranks Job::staying_where(const auto& holds) const {
  return without(proto::ranks_where(members_.size(), [&](size_t rank) { return holds(members_[rank]); }),
                 view_.departed);
}

bool Job::have_all(const auto& holds) const {
  for (uint16_t rank = 0; const Member& member : members_) {
    if (!view_.departed.contains(rank++) && !holds(member)) return false;
  }
  return true;
}

uint64_t Job::lowest(const auto& value_of) const {
  uint64_t least = UINT64_MAX;
  for (uint16_t rank = 0; const Member& member : members_) {
    if (!view_.departed.contains(rank++)) least = std::min<uint64_t>(least, value_of(member));
  }
  return least;
}

proto::Ranks Job::ranks_in(Presence presence) const {
  return staying_where([presence](const Member& member) { return member.presence == presence; });
}

proto::Ranks Job::ended_ranks() const {
  return proto::ranks_where(members_.size(), [this](size_t rank) { return members_[rank].has_ended; });
}

std::optional<proto::Refusal> Job::conflict_with(const proto::Join& join, const Peer& peer) const {
  const auto differ = [&](const char* what, const auto& first, const auto& second) {
    return mismatch(cat("the ranks disagree on ", what, ": rank ", terms_.shown_rank(), " has ", first,
                        " and rank ", join.shown_rank(), " has ", second),
                    proto::union_of({terms_.rank}, {join.rank}));
  };
  if (join.world_size != terms_.world_size)
    return differ("the world size", terms_.world_size, join.world_size);
  if (join.chunk_bytes != terms_.chunk_bytes)
    return differ("ALLSUM_CHUNK", terms_.chunk_bytes, join.chunk_bytes);
  if (join.window != terms_.window) {
    return differ("ALLSUM_WINDOW", uint64_t{terms_.window} * join.chunk_bytes,
                  uint64_t{join.window} * join.chunk_bytes);
  }
  // Otherwise a joiner's first sum would end a job that was running.
  if (join.generation > 0 && join.wire != terms_.wire)
    return differ("ALLSUM_WIRE", name_of(terms_.wire), name_of(join.wire));
  const Member& member = members_[join.rank];
  if (member.rank_incarnation != 0 && member.rank_incarnation != join.rank_incarnation) {
    return mismatch(cat("two processes claim rank ", join.shown_rank(), ": one at ", peer.address(),
                        member.peer != nullptr ? " and one at " + member.peer->address() : ""),
                    {join.rank});
  }
  return std::nullopt;
}

void Job::add_member(Peer& peer, const proto::Join& join, Time now) {
  Member& member = members_[join.rank];
  const bool was_absent = member.presence == Presence::kAbsent;
  member = {.peer = &peer,
            .rank_incarnation = join.rank_incarnation,
            .colocated = join.colocated,
            .host = join.host,
            .combines = join.combines,
            .own_reducer = join.own_reducer,
            .launch = join.launch,
            .global_rank = join.global_rank,
            .presence = Presence::kPresent,
            .heartbeat = {.first_missing = member.heartbeat.first_missing, .calls = member.heartbeat.calls},
            .silence = std::chrono::milliseconds(join.silence_ms),
            .host_silence = std::chrono::milliseconds(join.host_silence_ms),
            .heard = now,
            .host_heard = now};
  // Only this side knows by which address other machines reach the rank's host.
  member.own_reducer.host = join.colocated ? "" : without_port(peer.address());
  log(LogLevel::kInfo, join.rank, "joined");
  if (first_leave_) peer.send(*first_leave_);
  report_soon();
  if (std::ranges::count(members_, Presence::kAbsent, &Member::presence) > 0) return;
  if (const proto::OwnReducers offered = own_reducers(); !offered.reducers.empty())
    was_absent ? broadcast(offered) : peer.send(offered);
  // The ranks take a reducer into use only once it reports that they have all joined.
  if (was_absent) send_due_reports(now);
}

proto::OwnReducers Job::own_reducers() const {
  proto::OwnReducers offered;
  std::set<uint64_t> hosts;
  for (const Member& member : members_) {
    if (!member.own_reducer.secret.empty() && hosts.size() < proto::kMaxOwnReducers &&
        hosts.insert(member.host).second)
      offered.reducers.push_back(member.own_reducer);
  }
  return offered;
}

bool Job::shares_hosts() const {
  std::set<uint64_t> hosts;
  return std::ranges::any_of(
      members_, [&](const Member& member) { return member.combines && !hosts.insert(member.host).second; });
}

uint16_t Job::hosts() const {
  std::set<uint64_t> hosts;
  for (const Member& member : members_) hosts.insert(member.host);
  return static_cast<uint16_t>(hosts.size());
}

size_t Job::pool_size() const {
  size_t most = view_.in_use();
  for (const Member& member : members_) most = std::max<size_t>(most, member.heartbeat.pool_size);
  return most;
}

void Job::remove_member(size_t rank) {
  Member& member = members_[rank];
  if (member.presence != Presence::kLeft) {
    if (!member.hung_up && !first_leave_) log(LogLevel::kWarning, rank, "lost its connection");
    const bool is_closed = member.peer->host_answers();
    // A rank that was out of reach may have closed only this generation, long after it went on in another.
    member.has_ended = is_closed && !member.hung_up && member.presence != Presence::kUnreachable;
    member.presence = is_closed ? Presence::kClosed : Presence::kUnreachable;
  }
  member.peer = nullptr;
  member.entered_at.reset();
  // Before the job starts, a restarted process may still join as this rank.
  if (job_incarnation_ == 0) member = {};
  report_soon();
}

std::optional<Job::Remains> Job::remains() const {
  if (job_incarnation_ == 0 || !first_leave_) return std::nullopt;
  Remains remains{job_incarnation_, *first_leave_, ranks_in(Presence::kLeft), ended_ranks()};
  remains.first_leave.departed = view_.departed;
  return remains;
}

void Job::restore(const Remains& remains) {
  first_leave_ = remains.first_leave;
  for (uint16_t rank = 0; Member& member : members_) {
    if (remains.left.contains(rank)) member.presence = Presence::kLeft;
    member.has_ended = remains.ended.contains(rank++);
    if (member.has_ended) member.presence = Presence::kLeft;
  }
}

void Job::set_joiners(const std::vector<const Job*>& parties) {
  std::vector<proto::Joiner> joiners;
  for (const Job* party : parties) {
    if (joiners.size() < proto::kMaxJoiners)
      joiners.push_back({party->job_incarnation_, party->terms_.world_size});
  }
  if (std::exchange(joiners_, joiners) != joiners) report_soon();
}

bool Job::is_legal(const proto::View& view) const {
  const proto::View merged = view_.merged(view);
  return merged.entries.size() <= proto::kMaxViewEntries &&
         (merged.departed.empty() || merged.departed.back() < members_.size());
}

bool Job::on_message(size_t rank, const proto::Message& message, Time now) {
  Member& member = members_[rank];
  member.heard = member.host_heard = now;
  if (member.presence == Presence::kSilent || member.presence == Presence::kUnreachable) {
    member.presence = Presence::kPresent;
    report_soon();
  }
  const auto* view_ack = std::get_if<proto::ViewAck>(&message);
  if (view_ack != nullptr && view_.departed.contains(rank)) {
    member.peer->send(proto::NewView{view_, cause_});  // it has no say any more
  } else if (view_ack != nullptr && is_legal(view_ack->view) && !view_ack->view.departed.contains(rank)) {
    on_view_ack(member, *view_ack);
  } else if (const auto* heartbeat = std::get_if<proto::Heartbeat>(&message)) {
    on_heartbeat(member, *heartbeat, now);
  } else if (const auto* leave = std::get_if<proto::Leave>(&message)) {
    on_leave(rank, *leave, now);
  } else if (const auto* observations = std::get_if<proto::Observations>(&message)) {
    member.observations = *observations;
    const uint64_t held_up_us = std::min<uint64_t>(observations->held_up_us, INT64_MAX / 1000);
    stats_->note_held_up(rank, std::chrono::microseconds(held_up_us));
  } else {
    return false;
  }
  return true;
}

void Job::on_view_ack(Member& member, const proto::ViewAck& view_ack) {
  member.heartbeat = {.first_missing = view_ack.first_missing,
                      .calls = member.heartbeat.calls,
                      .pool_size = member.heartbeat.pool_size};
  if (cause_.text.empty()) cause_ = view_ack.cause;
  if (const proto::View merged = view_.merged(view_ack.view); merged != view_) {
    adopt(merged);
  } else if (view_ack.view != view_) {
    member.peer->send(proto::NewView{view_, cause_});
  }
  if (view_ack.view != view_) return;
  member.entered_at = view_ack.first_missing;
  member.reach = view_ack.reach;
  if (start_) member.peer->send(*start_);  // it has dialled again, and may have missed it
  start_or_rejoin();
}

void Job::on_heartbeat(Member& member, const proto::Heartbeat& heartbeat, Time now) {
  const bool catches_up =
      member.heartbeat.first_missing < closing_at_ && heartbeat.first_missing >= closing_at_;
  member.heartbeat = heartbeat;
  if (heartbeat.closing) raise_closing_at(heartbeat.first_missing, now);
  const auto has_caught_up = [this](const Member& other) {
    return other.heartbeat.first_missing >= closing_at_;
  };
  if (catches_up && have_all(has_caught_up)) {
    report_soon();
    send_due_reports(now);
  }
  start_or_rejoin();
}

// Ranks wait to hear that the others have caught up with this, so it is reported before the next tick.
void Job::raise_closing_at(uint64_t first_missing, Time now) {
  if (first_missing <= closing_at_) return;
  closing_at_ = first_missing;
  report_soon();
  send_due_reports(now);
}

void Job::on_leave(size_t rank, proto::Leave leave, Time now) {
  if (leave.status == proto::Status::kInProgress) {
    log(LogLevel::kInfo, rank, "hung up on this reducer: " + printable(leave.reason));
    members_[rank].hung_up = true;
    return;
  }
  const bool failed = leave.status != proto::Status::kOk && !leave.goes_on;
  log(failed && !first_leave_ ? LogLevel::kWarning : LogLevel::kInfo, rank,
      failed ? "left: " + printable(leave.reason) : "left");
  Member& member = members_[rank];
  member.presence = Presence::kLeft;
  member.has_ended = !leave.goes_on;
  member.heartbeat.first_missing = leave.first_missing;
  if (first_leave_) return;
  leave.rank = static_cast<uint16_t>(rank);
  first_leave_ = leave;
  broadcast(leave);
  report_soon();
  if (view_.departed.empty()) raise_closing_at(leave.first_missing, now);
}

void Job::adopt(const proto::View& view) {
  if (session_ != 0 && !view.keeps_lanes_of(view_, self_)) io_.retire_session(std::exchange(session_, 0));
  if (start_ && !view.has_toggles_of(view_)) ++view_changes_;
  if (view.departed != view_.departed) closing_at_ = 0;  // the chunks after the cut are numbered anew
  view_ = view;
  start_.reset();
  for (Member& member : members_) {
    member.entered_at.reset();
    member.heartbeat.next_to_send = 0;
  }
  oldest_chunk_ = proto::kNoChunk;
  broadcast(proto::NewView{view_, cause_});
}

void Job::start_or_rejoin() {
  const auto has_entered = [](const Member& member) { return member.entered_at.has_value(); };
  if (start_ || (first_leave_ && view_.departed.empty()) || !have_all(has_entered)) return;
  if (job_incarnation_ == 0) job_incarnation_ = digest_of(members_, members_);
  if (view_.uses(self_)) {
    budget_.widen(grant_, view_.lanes);
    grant_.shape.departed = view_.departed;
    if (session_ == 0) session_ = io_.open_session(grant_, stats_);
    io_.widen_session(session_, grant_);
    const uint64_t first_chunk = lowest([](const Member& member) { return *member.entered_at; });
    const uint64_t held_by_one = ~lowest([](const Member& member) { return ~*member.entered_at; });
    const uint64_t cut = std::min(held_by_one, lowest([](const Member& member) { return member.reach; }));
    start_ = proto::Start{view_,
                          job_incarnation_,
                          session_,
                          first_chunk,
                          static_cast<uint16_t>(grant_.lanes),
                          static_cast<uint16_t>(std::ranges::count_if(members_, &Member::colocated)),
                          shares_hosts(),
                          view_.departed.empty() ? 0 : cut,
                          hosts()};
    broadcast(*start_);
  } else if (have_all([](const Member& member) { return member.heartbeat.accepts_rejoin; })) {
    // Every rank can reach this reducer, so it puts itself into the view. This needs no state from before,
    // and so works for a reducer that is new to the job.
    adopt(view_.toggled(self_));
  }
}

void Job::tick(Time now) {
  for (size_t rank = 0; rank < members_.size(); ++rank) check_silence(rank, now);
  check_progress(now);
  send_due_reports(now);
}

// Reports are still sent to a silent rank, and TCP's acknowledgements of them show whether its host is up.
void Job::check_silence(size_t rank, Time now) {
  Member& member = members_[rank];
  if (member.peer == nullptr || now - member.heard <= member.silence) return;
  if (member.peer->host_answers()) member.host_heard = now;
  const bool is_reachable = now - member.host_heard <= member.silence;
  const Presence presence = is_reachable ? Presence::kSilent : Presence::kUnreachable;
  if (std::exchange(member.presence, presence) == presence) return;
  log(LogLevel::kWarning, rank,
      cat("has been silent for ", format_seconds(member.silence),
          is_reachable ? ", though its host answers" : ", and so has its host"));
  report_soon();
}

uint64_t Job::min_next_to_send() const {
  return lowest([](const Member& member) { return member.entered_at ? member.heartbeat.next_to_send : 0; });
}

void Job::check_progress(Time now) {
  uint64_t oldest = lowest([](const Member& member) { return member.heartbeat.unanswered; });
  if (oldest >= min_next_to_send()) oldest = proto::kNoChunk;
  if (std::exchange(oldest_chunk_, oldest) != oldest) oldest_since_ = now;
}

std::vector<Peer*> Job::abandon_peers(Time now) {
  // A stopped rank stays for as long as its host answers and others may wait for it.
  const bool is_running = job_incarnation_ != 0 && (!first_leave_ || !ranks_in(Presence::kPresent).empty());
  std::vector<Peer*> peers;
  for (uint16_t rank = 0; Member& member : members_) {
    const bool is_awaited = !view_.departed.contains(rank++) && is_running;
    const Time judged_at = is_awaited ? member.host_heard + member.host_silence : member.heard;
    if (member.peer == nullptr || now <= judged_at + kSilencesKept * member.silence) continue;
    member.hung_up = true;  // the end of its connection then proves nothing
    peers.push_back(member.peer);
  }
  return peers;
}

bool Job::claim_missing_ranks(const Job& forming) {
  const bool lacks_ranks =
      std::ranges::any_of(members_, [](const Member& member) { return member.rank_incarnation == 0; });
  if (!lacks_ranks || forming.members_.size() != members_.size() ||
      digest_of(members_, forming.members_) != job_incarnation_)
    return false;
  for (size_t rank = 0; rank < members_.size(); ++rank) {
    if (members_[rank].rank_incarnation == 0)
      members_[rank].rank_incarnation = forming.members_[rank].rank_incarnation;
  }
  return true;
}

void Job::broadcast(const proto::Message& message) {
  for (const Member& member : members_) {
    if (member.peer != nullptr && member.presence != Presence::kLeft) member.peer->send(message);
  }
}

void Job::report_soon() {
  for (Member& member : members_) member.report_due = {};
}

void Job::send_due_reports(Time now) {
  std::optional<proto::Message> message;
  for (Member& member : members_) {
    if (member.peer == nullptr || now < member.report_due) continue;
    if (!message) message = report(now);
    member.peer->send(*message);
    const bool has_lost_a_rank = !std::get<proto::Report>(*message).closed.empty();
    const Duration interval = proto::heartbeat_interval(member.silence);
    member.report_due = now + (has_lost_a_rank ? std::min(interval, kLostRankReportInterval) : interval);
  }
}

proto::Report Job::report(Time now) const {
  const uint64_t min_calls = lowest([](const Member& member) { return member.heartbeat.calls; });
  const auto has_fewest_calls = [&](const Member& member) { return member.heartbeat.calls == min_calls; };
  proto::Report report{
      .min_first_missing = lowest([](const Member& member) { return member.heartbeat.first_missing; }),
      .min_next_to_send = min_next_to_send(),
      .min_calls = min_calls,
      .closing_at = closing_at_,
      .behind = staying_where(has_fewest_calls),
      .absent = ranks_in(Presence::kAbsent),
      .closed = ranks_in(Presence::kClosed),
      .silent = silent_ranks(),
      .unreachable = ranks_in(Presence::kUnreachable),
      .left = ranks_in(Presence::kLeft),
      .ended = ended_ranks(),
      .joiners = joiners_,
      .cpu_ns_per_mib = io_.cpu_ns_per_mib()};
  if (report.behind.size() + view_.departed.size() == members_.size())
    report.behind.clear();  // none is ahead
  if (!start_) return report;
  report.stalled = stalled_ranks(now);
  report.attached = io_.attached(session_);
  return report;
}

// The ranks whose path to this reducer seems to drop data. If some ranks have the oldest chunk's answer, they
// are the others. If none has, they are the ranks that the lane is waiting for.
proto::Ranks Job::stalled_ranks(Time now) const {
  const Duration silence = std::chrono::milliseconds(terms_.silence_ms);
  if (oldest_chunk_ == proto::kNoChunk || now - oldest_since_ < silence / 2) return {};
  proto::Ranks ranks =
      staying_where([this](const Member& member) { return member.heartbeat.unanswered == oldest_chunk_; });
  if (ranks.size() + view_.departed.size() == members_.size())
    ranks = without(io_.awaited(session_, oldest_chunk_), view_.departed);
  // A rank that has just been stopped holds up chunks too, and its path is not to blame.
  std::erase_if(ranks, [&](uint16_t rank) { return now - members_[rank].heard > silence / 3; });
  return ranks;
}

void Job::log(LogLevel level, size_t rank, const std::string& event) {
  const std::string generation = terms_.generation > 0 ? cat(", generation ", terms_.generation) : "";
  const int global = members_[rank].global_rank;
  const std::string known_as =
      global < 0 || std::cmp_equal(global, rank) ? "" : cat(" (global rank ", global, ")");
  io_.log(level, cat("job ", quote(terms_.job), generation, ": rank ", rank, " of ", members_.size(),
                     known_as, " at ", members_[rank].peer->address(), " ", event));
}

}  // namespace allsum::server
