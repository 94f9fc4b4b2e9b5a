#include "tests/sim/elastic_worker.hpp"

namespace allsum::sim {

using client::Ballot;
using Result = client::Regrouping::Result;
using proto::Status;

ElasticWorker::ElasticWorker(Simulation& sim, size_t index, Lineage& lineage)
    : SimProcess(sim, index), lineage_(lineage), next_point_(sim.scenario.regroups_every) {}

void ElasticWorker::run_program() {
  if (is_ending_) {
    is_over_ = std::ranges::all_of(comms_,
                                   [](const SimCommunicator& comm) { return comm.membership().has_ended(); });
  } else if (is_member_ && !regrouping_) {
    run_steps();
  } else {
    is_member_ ? run_change() : run_joiner();
    program_.wake_at(sim_.clock.now + sim_.tick);  // nothing announces a departure or an invitation
  }
}

void ElasticWorker::run_steps() {
  collect_calls();
  const client::Outcomes& calls = current().calls();
  if (!current().membership().has_started()) return calls.has_failed() ? end(calls.failure()) : void();
  if (step_ == spec_.steps.size()) return end({});
  if (step_ == next_point_) return begin_change(step_ >= spec_.leaves_at ? Ballot::kLeave : Ballot::kStay);
  if (calls.has_failed()) {
    take_back_buffers();
    return calls.failure().status == Status::kPeerLost ? begin_change(Ballot::kShrink) : end(calls.failure());
  }
  while (in_flight() < spec_.calls_in_flight &&
         step_ + in_flight() < std::min(next_point_, spec_.steps.size())) {
    CallSpec step = spec_.steps[step_ + in_flight()];
    step.call.root %= current().settings().world_size;
    if (!post(step)) break;
  }
}

void ElasticWorker::collect_calls() {
  for (const Time now = sim_.clock.now; step_ - first_step_ < current().calls().finished_calls(); ++step_) {
    lineage_.on_result(current().settings().attempt, step_ - first_step_ + 1, collect());
    longest_pause_ = std::max(longest_pause_, now - returned_at_.value_or(now) - spec_.steps[step_].pause);
    returned_at_ = now;
  }
}

void ElasticWorker::begin_change(Ballot::Wish wish) {
  SimCommunicator& comm = current();
  if (const std::optional<proto::Failure> ending = comm.council().ending()) return end(ending);
  sim_.trace("worker ", index_, std::array{"", " regroups", " shrinks", " leaves"}[wish], " at step ", step_);
  regrouping_.emplace(comm.settings(), comm.council(), &comm.roster(), static_cast<NextGeneration&>(*this),
                      wish, step_ - first_step_, sim_.clock.random.next());
  program_.wake_at(sim_.clock.now + sim_.tick);
  if (wish == Ballot::kShrink) ++sim_.coverage[path("shrinks")];
  if (wish != Ballot::kStay || !comm.roster().joiners().empty()) sim_.on_moment(Moment::kChange);
}

void ElasticWorker::run_change() {
  const std::optional<Result> result = regrouping_->advance();
  if (!result) return;
  const client::Change change = regrouping_->change();
  const proto::Failure failure = regrouping_->failure();
  regrouping_.reset();
  program_.wake();
  if (current().calls().finished_calls() != step_ - first_step_)
    throw Violation("a call finished after it had failed");
  if (result == Result::kUnchanged) {
    next_point_ += sim_.scenario.regroups_every;
  } else if (result == Result::kFailed) {
    current().abort();
    end(failure);
  } else if (result == Result::kLeft) {
    ++sim_.coverage[path("ranks that left")];
    end({});
  } else {
    const size_t first_step = first_step_ + change.last_call;
    if (first_step > step_) throw Violation("a survivor lacks the last call that all are said to hold");
    if (first_step < step_ && spec_.steps[first_step].call.kind == proto::Kind::kAllReduce)
      throw Violation(cat("an all-reduce returned on worker ", index_, " and failed on another survivor"));
    if (first_step < step_) ++sim_.coverage[path("calls that not all survivors held")];
    enter(first_step);
  }
}

void ElasticWorker::run_joiner() {
  const bool is_late = sim_.clock.now - spec_.starts_at > spec_.settings.join_timeout;
  if (!joining_) {
    if (const std::optional<proto::Invitation> invitation = current().roster().invitation()) {
      current().close();
      joining_.emplace(*invitation, 0, static_cast<NextGeneration&>(*this));
    } else if (is_late || current().calls().has_failed()) {
      end(proto::Failure{Status::kTimedOut, "it was not taken in"});
    }
    return;
  }
  const std::optional<proto::Failure> outcome = joining_->advance();
  if (!outcome) return;
  if (outcome->status != Status::kOk) {
    ++sim_.coverage[path("invitations that came to nothing")];
    joining_.reset();
    client::CoreSettings settings = spec_.settings;
    settings.rank_incarnation = sim_.clock.random.next() | 1;
    settings.job += cat(settings.rank_incarnation);
    current_ = &open(settings);
    return;
  }
  is_member_ = true;
  enter(lineage_.first_step_of(next_->settings().attempt));
  ++sim_.coverage[path("ranks that joined")];
  program_.wake();
}

void ElasticWorker::enter(size_t first_step) {
  current().close();
  current_ = std::exchange(next_, nullptr);
  step_ = first_step_ = first_step;
  next_point_ = (step_ / sim_.scenario.regroups_every + 1) * sim_.scenario.regroups_every;
  sim_.trace("worker ", index_, " is rank ", current().settings().rank, " of ",
             current().settings().world_size, " in generation ", current().settings().generation,
             ", from step ", step_);
}

void ElasticWorker::end(std::optional<proto::Failure> failure) {
  failure_ = std::move(failure);
  is_ending_ = true;
  current().close();
  program_.wake();
  if (!failure_) sim_.on_moment(Moment::kClose);
}

void ElasticWorker::form(const client::Seat& seat) {
  client::CoreSettings settings = current().settings();
  settings.rank_incarnation = sim_.clock.random.next() | 1;
  seat.apply_to(settings);
  next_ = &open(settings);
  if (!is_member_) return;
  const client::Change& change = regrouping_->change();
  lineage_.on_forming(current().settings().attempt, seat.attempt, change, first_step_ + change.last_call);
}

proto::Failure ElasticWorker::outcome() {
  if (next_->membership().has_started()) return {};
  return next_->calls().has_failed() ? next_->calls().failure() : proto::Failure{Status::kInProgress};
}

void ElasticWorker::abandon(bool goes_on) {
  ++sim_.coverage[path("generations abandoned")];
  next_->roster().set_goes_on(goes_on);
  std::exchange(next_, nullptr)->abort();
}

}  // namespace allsum::sim
