#include "client/lib/core/membership.hpp"

#include <algorithm>
#include <utility>

#include "client/lib/core/diagnosis.hpp"
#include "common/base/text.hpp"
#include "proto/limits.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;
using proto::Failure;
using proto::Status;

// Well inside the grace that the other ranks give a rank whose connections have closed.
constexpr Duration kLongestRedialDelay = 400ms;
constexpr Duration kRedialAfterRefusal = 5s;
constexpr const char* kLostElsewhere = "another rank has lost it";
// A path that damages more than this in a row is given up, as resending over it would cost more than it
// carries.
constexpr int kMostBadChecksums = 2;

uint32_t milliseconds_of(Duration time) {
  return static_cast<uint32_t>(std::min<int64_t>(time / 1ms, UINT32_MAX));
}

proto::Join join_of(const Settings& settings, size_t reducer, bool colocated, uint64_t job_incarnation) {
  proto::Join join{
      .job = settings.job,
      .rank_incarnation = settings.rank_incarnation,
      .job_incarnation = job_incarnation,
      .rank = settings.rank,
      .world_size = settings.world_size,
      .pool_size = static_cast<uint16_t>(settings.reducers.size()),
      .reducer = static_cast<uint16_t>(reducer),
      .chunk_bytes = static_cast<uint32_t>(settings.chunk_bytes),
      .window = static_cast<uint32_t>(settings.window),
      .lanes = static_cast<uint16_t>(settings.lanes),
      .silence_ms = milliseconds_of(settings.silence),
      .colocated = colocated,
      .host_silence_ms = milliseconds_of(settings.host_silence),
  };
  for (const std::string& address : settings.reducers) join.pool += (join.pool.empty() ? "" : ",") + address;
  for (const char c : join.pool) join.pool_digest = proto::mix(join.pool_digest, static_cast<uint8_t>(c));
  if (constexpr size_t kMostShown = 600; join.pool.size() > kMostShown)
    join.pool = join.pool.substr(0, kMostShown) + "...";
  return join;
}

}  // namespace

Membership::Membership(const Settings& settings, Ledger& ledger, Counters& counters, Transport& transport,
                       Time now)
    : settings_(settings),
      ledger_(ledger),
      counters_(counters),
      transport_(transport),
      links_(settings.reducers.size()),
      watchdog_(settings, links_, now),
      balancer_(settings.reducers,
                [&transport](Level level, const std::string& line) { transport.log(level, line); }),
      view_(links_.size()),
      now_(now) {}

void Membership::tick() {
  if (has_ended()) return;
  const Ledger::Progress progress = ledger_.progress();
  const auto failure = watchdog_.check(
      {progress, counters_.reads, started_, phase_ == Phase::kRunning, job_incarnation_ != 0, opening_steps_},
      now_);
  if (closing_ && (failure || watchdog_.may_leave(progress.first_missing, now_))) {
    const Failure closed{Status::kAborted, "the communicator is closed"};
    // A rank that still waits must hear of the fault, and not blame this one for leaving.
    if (failure && !watchdog_.another_has_closed()) return end(closed, failure->status, failure->text);
    const std::string news = cat("rank ", settings_.rank, " has left: it closed its communicator after ",
                                 progress.calls, " calls");
    return end(closed, Status::kOk, news);
  }
  if (failure) return fail(*failure);
  if (const auto warning = watchdog_.take_warning(now_)) transport_.log(Level::kWarning, *warning);

  for (size_t reducer = 0; reducer < links_.size(); ++reducer) tend(reducer);
  if (watchdog_.is_stalled(now_)) on_stall(schedule_.reducer_of(progress.first_unanswered));
  if (settings_.rank == 0 && settings_.balances && phase_ == Phase::kRunning) balance();
  if (now_ >= heartbeat_due_ ||
      (reported_first_missing_ < closing_at_ && progress.first_missing >= closing_at_))
    send_heartbeats();
}

// One rank decides, and the others hear of it as of any new view.
void Membership::balance() {
  // Reducers that all share this host's processors differ only by chance.
  if (std::ranges::all_of(links_, &Link::colocated) || watchdog_.is_doomed())
    return ledger_.hold_later_calls(false);
  const std::optional<Reading> reading = ledger_.take_reading();
  if (reading && balancer_.weights() == view_.weights) balancer_.on_reading(*reading, now_);
  // A new view needs every rank, and one that has finished its last call may be gone without a word.
  const bool has_news = balancer_.weights() != view_.weights;
  ledger_.hold_later_calls(has_news);
  if (has_news && ledger_.progress().held_back) adopt(view_.with_weights(balancer_.weights()));
}

void Membership::tend(size_t reducer) {
  Link& link = links_[reducer];
  if (link.state != Link::State::kDown && now_ - link.heard > settings_.silence) {
    disconnect(reducer, cat("no answer for ", format_seconds(settings_.silence)), Parting::kPark);
  }
  check_opening(reducer);
  // Reducers that are out are dialled too. Otherwise two ranks that each dropped a different one would never
  // meet.
  if (link.state == Link::State::kDown && now_ >= link.dial_at) {
    link.state = Link::State::kDialling;
    link.heard = now_;
    transport_.dial(reducer);
  }
  // Once all ranks have joined, a job waits only briefly for the rest of a pool that may be starting too.
  const Duration patience = std::min({Duration(2s), settings_.silence, settings_.join_timeout / 4});
  if (!started_ && link.state != Link::State::kUp && all_joined_at_ &&
      (link.has_refused || now_ - *all_joined_at_ > patience)) {
    take_out(reducer, link.trouble);
  }
}

void Membership::check_opening(size_t reducer) {
  Link& link = links_[reducer];
  if (phase_ != Phase::kOpening || link.unopened_lanes == 0) return;
  // The reducer may be shaking hands with another job's lanes, which this rank cannot see.
  const Duration limit =
      settings_.silence + static_cast<int64_t>(settings_.world_size * settings_.lanes) * 1ms;
  if (now_ - std::max(opening_moved_at_, link.attached_at) <= limit) return;
  link.drops_data = now_ - link.heard < settings_.silence / 2;
  take_out(reducer, cat("no data connection from rank ", settings_.rank, " within ", format_seconds(limit)));
}

void Membership::on_stall(size_t reducer) {
  // Then no reducer is to blame. New connections may take another route, or find the path mended.
  if (!ranks_stalled_everywhere(links_).empty()) return adopt(view_.retried());
  links_[reducer].drops_data = true;
  take_out(reducer, describe_stall_at(links_[reducer]));
}

void Membership::on_connected(size_t reducer, bool colocated) {
  if (has_ended()) return;
  links_[reducer].colocated = colocated;
  links_[reducer].state = Link::State::kUp;
  links_[reducer].heard = links_[reducer].audible_at = now_;
  transport_.send(reducer, join_of(settings_, reducer, colocated, job_incarnation_));
  send_view_ack(reducer);
}

void Membership::on_message(size_t reducer, const proto::Message& message) {
  if (has_ended()) return;
  links_[reducer].heard = now_;
  if (const auto* report = std::get_if<proto::Report>(&message)) {
    on_report(reducer, *report);
  } else if (const auto* start = std::get_if<proto::Start>(&message)) {
    on_start(reducer, *start);
  } else if (const auto* news = std::get_if<proto::NewView>(&message);
             news && news->view.size() == view_.size()) {
    adopt(view_.merged(news->view));
  } else if (const auto* leave = std::get_if<proto::Leave>(&message)) {
    // A rank can only close a job that has started, even if our own lanes were not open yet.
    started_ = started_ || leave->status == Status::kOk;
    watchdog_.on_leave(*leave, now_);
  } else if (const auto* refusal = std::get_if<proto::Refusal>(&message)) {
    const Status status = refusal->status == Status::kMismatch ? Status::kMismatch : Status::kRefused;
    on_disconnected(reducer, {status, printable(refusal->reason)});
  } else {
    disconnect(
        reducer,
        std::holds_alternative<proto::GoAway>(message) ? "it is shutting down" : "it broke the protocol",
        Parting::kClose);
  }
}

void Membership::on_disconnected(size_t reducer, const Failure& why) {
  if (has_ended()) return;
  if (why.status != Status::kPoolLost) return on_verdict(reducer, why, Parting::kClose);
  const Parting parting = why.is_damage ? Parting::kPark : Parting::kClose;
  if (why.is_damage && tolerate_damage(reducer, why.text)) return drop_connection(reducer, why.text, parting);
  disconnect(reducer, why.text, parting);
}

// A reducer that refuses the job is no worse than a dead one, unless they all do.
void Membership::on_verdict(size_t reducer, const Failure& why, Parting parting) {
  const bool is_ours = why.status == Status::kSystemError;
  if (!started_ && why.status == Status::kMismatch) return fail(why);
  if (!started_ && is_ours)
    return give_up(
        {why.status, cat("cannot connect to reducer ", settings_.reducers[reducer], ": ", why.text)});

  const std::string reason = is_ours ? why.text : "refused the job: " + why.text;
  Link& link = links_[reducer];
  if (!view_.uses(reducer) && reason != link.trouble)
    transport_.log(Level::kWarning,
                   cat("reducer ", settings_.reducers[reducer], " stays out of use: ", reason));
  drop_connection(reducer, reason, parting);
  link.has_refused = true;
  link.dial_at = now_ + std::min(kRedialAfterRefusal, settings_.silence);
  if (started_) return take_out(reducer, reason);
  if (std::ranges::all_of(links_, &Link::has_refused)) give_up(explain_refusals(settings_, links_));
}

// Warns of a bad checksum. False if there have been too many to keep the reducer in use.
bool Membership::tolerate_damage(size_t reducer, const std::string& what) {
  Link& link = links_[reducer];
  if (now_ - std::exchange(link.bad_checksum_at, now_) > settings_.silence) link.bad_checksums = 0;
  if (link.bad_checksums == kMostBadChecksums) return false;
  ++link.bad_checksums;
  if (link.state == Link::State::kUp || what != link.trouble)
    transport_.log(Level::kWarning,
                   cat("reducer ", settings_.reducers[reducer], ": ", what, "; trying again"));
  return true;
}

void Membership::disconnect(size_t reducer, const std::string& why, Parting parting) {
  const bool was_up = links_[reducer].state == Link::State::kUp;
  drop_connection(reducer, why, parting);
  if (std::exchange(links_[reducer].is_out_quietly, false)) log_out_of_use(reducer, Level::kWarning);
  if (was_up || started_) take_out(reducer, why);
}

void Membership::drop_connection(size_t reducer, const std::string& why, Parting parting) {
  Link& link = links_[reducer];
  const bool was_up = link.state == Link::State::kUp;
  if (was_up) transport_.send(reducer, proto::Leave{Status::kInProgress, 0, why});
  if (was_up && parting == Parting::kPark) {
    link.is_parked = true;
    transport_.park(reducer);
  } else {
    transport_.hang_up(reducer);
  }
  link.state = Link::State::kDown;
  link.trouble = why;
  link.has_refused = false;
  link.start.reset();
  link.report.reset();
  link.dial_at = now_ + link.redial_delay;
  link.redial_delay = std::clamp<Duration>(2 * link.redial_delay, 25ms, kLongestRedialDelay);
}

void Membership::on_lane_lost(size_t reducer, const Failure& why) {
  if (has_ended()) return;
  if (why.status != Status::kPoolLost) on_verdict(reducer, why, Parting::kPark);
  if (has_ended()) return;
  // A new view has all that is in flight sent again.
  if (why.is_damage && tolerate_damage(reducer, why.text)) return adopt(view_.retried());
  take_out(reducer, why.status == Status::kPoolLost ? why.text : links_[reducer].trouble);
}

// One rank's word is enough: a false alarm costs a pause and cannot change a result.
void Membership::take_out(size_t reducer, const std::string& why) {
  if (!view_.uses(reducer)) return;
  links_[reducer].trouble = why;
  adopt(view_.toggled(reducer));
}

void Membership::adopt(const proto::View& view) {
  if (view == view_) return;
  // From here until the next Start `first_missing` stands still, so every reducer works out the same place to
  // resume.
  ledger_.halt();
  transport_.close_lanes();
  watchdog_.on_lanes_changed(now_);
  phase_ = Phase::kGathering;

  const proto::View before = std::exchange(view_, view);
  for (size_t reducer = 0; reducer < links_.size(); ++reducer) {
    links_[reducer].start.reset();
    if (links_[reducer].report) links_[reducer].report->min_next_to_send = 0;
    if (view_.generations[reducer] != before.generations[reducer]) note_turn(reducer);
  }
  for (size_t reducer = 0; reducer < links_.size(); ++reducer) send_view_ack(reducer);
}

void Membership::note_turn(size_t reducer) {
  balancer_.on_pool_changed();
  Link& link = links_[reducer];
  const Duration stay = now_ - std::exchange(link.turned_at, now_);
  const bool in_use = view_.uses(reducer);
  if (counters_.reducers[reducer].in_use.exchange(in_use) == in_use) return;
  if (in_use) {
    ++counters_.rejoins;
    link.is_out_quietly = false;
    link.trouble = kLostElsewhere;
    return transport_.log(Level::kInfo, cat("reducer ", settings_.reducers[reducer], " is in use again"));
  }

  ++counters_.failovers;
  const bool relapsed = std::exchange(link.has_been_out, true) && stay < 4 * settings_.silence;
  link.probation =
      relapsed ? std::clamp(2 * link.probation, settings_.silence / 20, 60 * settings_.silence) : 0s;
  // Each try of such a path costs the job a whole silence limit.
  if (std::exchange(link.drops_data, false)) link.probation = std::max(link.probation, 4 * settings_.silence);
  if (link.trouble == kLostElsewhere && !link.stalled.empty()) link.trouble = describe_stall_at(link);
  // A rank that was cut off has given up every reducer, and they are back as soon as it is. So that is a
  // warning only if this rank loses the reducer too.
  link.is_out_quietly = link.trouble == kLostElsewhere && watchdog_.has_just_missed_a_rank(now_);
  log_out_of_use(reducer, link.is_out_quietly ? Level::kInfo : Level::kWarning);
}

void Membership::log_out_of_use(size_t reducer, Level level) {
  if (watchdog_.is_doomed()) return;
  const std::string sequel = view_.in_use() == 0
                                 ? "waiting for a reducer to come back"
                                 : cat("going on with ", view_.in_use(), " of ", view_.size());
  transport_.log(level, cat("reducer ", settings_.reducers[reducer], " is out of use (",
                            links_[reducer].trouble, "); ", sequel));
}

void Membership::send_view_ack(size_t reducer) {
  if (links_[reducer].state != Link::State::kUp) return;
  transport_.send(reducer, proto::ViewAck{view_, ledger_.progress().first_missing});
  send_heartbeat(reducer);
}

void Membership::send_heartbeat(size_t reducer) {
  const Link& link = links_[reducer];
  if (link.state != Link::State::kUp) return;
  const Ledger::Progress progress = ledger_.progress();
  // With nothing else to run on, a doubtful reducer is better than none.
  const Duration probation =
      view_.in_use() > 0 ? link.probation : std::min(link.probation, settings_.silence / 20);
  // A handshake alone does not show that the way back works.
  const bool accepts_rejoin = link.report && now_ - link.turned_at >= probation;
  transport_.send(reducer,
                  proto::Heartbeat{.first_missing = progress.first_missing,
                                   .next_to_send = phase_ == Phase::kRunning ? progress.next_to_send : 0,
                                   .calls = progress.calls,
                                   .closing = closing_,
                                   .accepts_rejoin = accepts_rejoin,
                                   .unanswered = ledger_.first_unanswered_by(reducer)});
}

void Membership::send_heartbeats() {
  reported_first_missing_ = ledger_.progress().first_missing;
  heartbeat_due_ = now_ + proto::heartbeat_interval(settings_.silence);
  for (size_t reducer = 0; reducer < links_.size(); ++reducer) send_heartbeat(reducer);
}

void Membership::on_report(size_t reducer, const proto::Report& report) {
  Link& link = links_[reducer];
  // A path that works one way only. The delay lets a rank that was merely paused be heard again.
  if (!report.silent.contains(settings_.rank)) link.audible_at = now_;
  if (now_ - link.audible_at > settings_.silence / 5)
    return disconnect(reducer, "it does not hear this rank", Parting::kPark);
  if (report.min_first_missing > watchdog_.min_first_missing()) {
    for (Link& each : links_) each.stalled.clear();
  }
  if (!report.stalled.empty()) link.stalled = report.stalled;
  if (phase_ == Phase::kOpening && link.report && report.attached > link.report->attached) {
    link.attached_at = now_;
    opening_steps_ += report.attached - link.report->attached;
  }
  watchdog_.on_report(link, report, now_);
  const bool is_first = !std::exchange(link.report, report);
  if (is_first && !view_.uses(reducer)) send_heartbeat(reducer);
  if (std::exchange(link.is_parked, false)) transport_.close_parked(reducer);
  if (is_first && !started_) link.trouble = kLostElsewhere;
  link.has_refused = false;
  link.redial_delay = {};
  closing_at_ = std::max(closing_at_, report.closing_at);
}

void Membership::on_start(size_t reducer, const proto::Start& start) {
  if (!all_joined_at_) all_joined_at_ = now_;
  if (start.view != view_ || phase_ != Phase::kGathering) return;
  if (start.lanes == 0 || start.lanes > proto::kMaxLanes || !ledger_.can_resume_from(start.first_chunk)) {
    return disconnect(reducer, "it broke the protocol", Parting::kClose);
  }
  links_[reducer].start = start;
  links_[reducer].trouble = kLostElsewhere;
  open_lanes_if_ready();
}

void Membership::open_lanes_if_ready() {
  std::vector<proto::Schedule::Reducer> pool(links_.size());
  std::vector<LanePlan> plans;
  const proto::Start* first = nullptr;
  size_t ranks_on_a_host = 1;
  for (size_t reducer = 0; reducer < links_.size(); ++reducer) {
    if (!view_.uses(reducer)) continue;
    const std::optional<proto::Start>& start = links_[reducer].start;
    if (!start) return;
    if (first == nullptr) first = &*start;
    if (start->job_incarnation != (job_incarnation_ != 0 ? job_incarnation_ : first->job_incarnation) ||
        start->first_chunk != first->first_chunk) {
      return fail({Status::kMismatch, cat("two processes claim one rank of job ", quote(settings_.job),
                                          ": its reducers do not see the same workers")});
    }
    pool[reducer] = {start->lanes, view_.weights[reducer], start->local_ranks > 0};
    links_[reducer].unopened_lanes = start->lanes;
    ranks_on_a_host = std::max<size_t>(ranks_on_a_host, start->local_ranks);
    for (uint16_t lane = 0; lane < start->lanes; ++lane)
      plans.push_back({reducer, {start->session, lane, settings_.rank}});
  }
  if (first == nullptr) return;
  if (std::exchange(job_incarnation_, first->job_incarnation) == 0) rejoin_unused_reducers();
  first_chunk_ = first->first_chunk;
  schedule_ = proto::Schedule(pool, (settings_.world_size + ranks_on_a_host - 1) / ranks_on_a_host);
  phase_ = Phase::kOpening;
  opening_steps_ = 0;
  on_lane_step();
  transport_.open_lanes(plans);
}

// Such a reducer may hold some ranks as a job that is still forming, and so have no room for the one that has
// started.
void Membership::rejoin_unused_reducers() {
  for (size_t reducer = 0; reducer < links_.size(); ++reducer) {
    if (!view_.uses(reducer) && links_[reducer].state == Link::State::kUp)
      drop_connection(reducer, "the job has started without it", Parting::kClose);
  }
}

void Membership::on_lane_step() {
  opening_moved_at_ = now_;
  ++opening_steps_;
}

void Membership::on_lane_open(size_t reducer) {
  --links_[reducer].unopened_lanes;
  on_lane_step();
}

void Membership::on_lanes_open(Duration round_trip) {
  if (phase_ != Phase::kOpening) return;
  phase_ = Phase::kRunning;
  started_ = true;
  watchdog_.on_lanes_changed(now_);
  ledger_.resume(first_chunk_, schedule_, round_trip);
}

void Membership::close() {
  if (has_ended() || closing_) return;
  closing_ = true;
  watchdog_.on_closing(now_);
  send_heartbeats();
}

void Membership::give_up(const Failure& why) {
  const bool is_ours_alone = why.status == Status::kAborted || why.status == Status::kSystemError;
  end(why, is_ours_alone ? Status::kPeerLost : why.status,
      cat("rank ", settings_.rank, " gave up: ", why.text));
}

void Membership::fail(const Failure& why) { end(why, why.status, why.text); }

void Membership::end(const Failure& why, Status status_for_others, const std::string& text_for_others) {
  if (has_ended()) return;
  phase_ = Phase::kEnded;
  ledger_.halt();
  transport_.close_lanes();
  const proto::Leave last_words{status_for_others, ledger_.progress().first_missing, text_for_others};
  for (size_t reducer = 0; reducer < links_.size(); ++reducer) {
    if (links_[reducer].state == Link::State::kUp) transport_.send(reducer, last_words);
  }
  transport_.await_buffers();
  ledger_.fail(why);
}

}  // namespace allsum::client
