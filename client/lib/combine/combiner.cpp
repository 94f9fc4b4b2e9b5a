#include "client/lib/combine/combiner.hpp"

#include <algorithm>

#include "client/lib/core/failure_detector.hpp"
#include "common/net/clock.hpp"
#include "common/net/thread.hpp"

namespace allsum::client {
namespace {

using proto::Failure;
using proto::Status;

// A wait ends with the bell, except for a neighbour's death. An idle rank wakes only to show that it runs.
constexpr Duration kBusySleep = std::chrono::milliseconds(100);
constexpr Duration kIdleSleep = std::chrono::milliseconds(500);

}  // namespace

Combiner::Combiner(Communicator& world, Team team)
    : world_(world),
      settings_(world.settings()),
      team_(std::move(team)),
      rails_(team_, world.settings()),
      markers_(hosts() > 1 ? &world.call_queue() : nullptr) {
  const std::future<void> is_alive = is_alive_.get_future();
  thread_ = net::start_thread("allsum-combine", [this, may_serve = may_serve_.get_future().share()] {
    team_.mine().alive.raise();
    is_alive_.set_value();
    may_serve.wait();
    run();
    team_.mine().alive.lower();
    stopped_.set_value();
  });
  is_alive.wait();
  try {
    has_started_ = meet();
  } catch (const std::exception& error) {
    request_stop({Status::kSystemError, error.what()});
  }
  may_serve_.set_value();
  if (!has_started_) wait_for_failure();
}

// After this every rank's flag is raised, so that its death would be seen.
bool Combiner::meet() {
  CallQueue& world = world_.call_queue();
  std::optional<Failure> failure = rails_.wait_until_started(world);
  if (!failure && world.run_setup({.kind = proto::Kind::kBarrier}, nullptr, nullptr) != Status::kOk)
    failure = world.failure();
  if (failure) {
    request_stop(*failure);
    return false;
  }
  world.carry_only_markers();
  markers_ != nullptr ? world_.set_bell(team_.mine().bell) : world_.begin_close();
  return true;
}

Combiner::~Combiner() {
  request_stop({Status::kAborted, kAbortedText});
  thread_.join();
}

uint64_t Combiner::post(proto::Call call, const void* in, void* out) {
  std::unique_lock lock(mutex_);
  if (has_failed()) return 0;
  call.number = posted_calls_ + 1;
  requests_.push_back({call, in, out});
  posted_calls_ = call.number;
  lock.unlock();
  team_.mine().bell.ring();
  return call.number;
}

void Combiner::abort() {
  request_stop({Status::kAborted, kAbortedText});
  wait_for_failure();
  // Another rank's close leaves the rails waiting for the other hosts.
  if (failure().is_close) rails_.abort();
}

void Combiner::close() {
  wait(posted_calls(), std::nullopt);
  request_stop({});
  wait_until_stopped();
}

void Combiner::begin_exit() {
  request_stop(finished_calls() == posted_calls() ? Failure() : Failure{Status::kAborted, kExitingText});
}

void Combiner::request_stop(const Failure& why) {
  std::unique_lock lock(mutex_);
  if (!stop_request_) stop_request_ = why;
  lock.unlock();
  team_.mine().bell.ring();
}

void Combiner::run() {
  try {
    finish(serve());
  } catch (const std::exception& error) {
    finish({Status::kSystemError, error.what()});
  }
}

// Gives why it has ended.
Failure Combiner::serve() {
  AwakeTime awake;
  std::vector<Request> requests;
  for (bool has_moved = true;;) {
    std::unique_lock lock(mutex_);
    if (stop_request_) return *stop_request_;
    requests.swap(requests_);
    lock.unlock();
    for (const Request& request : requests) pipeline_.add(request.call, request.in, request.out);
    requests.clear();

    const Time now = awake.at(net::now());
    const std::optional<Failure> failure = watch_.check(has_moved, now);
    if (markers_ == nullptr && council_.is_in_session()) give_up_stopped_ranks(now);
    const bool was_checked = !has_moved;
    has_moved = !loss_ && pipeline_.advance();
    has_moved = council_.advance() || has_moved;
    if (pipeline_.finished_calls() != finished_calls_) {
      finished_calls_ = pipeline_.finished_calls();
      notify();
    }
    if (!loss_ && council_.is_settling()) on_loss(council_.loss());
    if (has_moved) continue;
    if (failure && !loss_) {
      if (failure->status != Status::kPeerLost || !has_started_) return *failure;
      on_loss(*failure);
      has_moved = true;
    }
    // The world's account comes with its own failure, which may be a moment behind.
    if (council_.has_settled() && !has_failed() && (markers_ == nullptr || markers_->has_failed()))
      fail_calls(markers_ != nullptr ? markers_->failure() : *loss_);
    if (const std::optional<Failure> ending = council_.why_over();
        ending && (loss_ || council_.is_in_session()))
      return *ending;
    if (has_moved) continue;
    const bool is_busy = (pipeline_.oldest_call() != nullptr && !has_failed()) || council_.is_in_session();
    const Duration sleep = is_busy ? kBusySleep : kIdleSleep;
    if (was_checked) team_.mine().bell.wait(std::min(sleep, proto::heartbeat_interval(settings_.silence)));
  }
}

void Combiner::on_loss(const Failure& loss) {
  loss_ = loss;
  if (markers_ != nullptr && !markers_->has_failed() && !loss.is_close && !loss.ranks.empty())
    world_.roster().report({loss, watch_.have_died(loss.ranks)});
  rails_.begin_stopping(loss);
  council_.begin_settling(loss);
  // A rank closes only when the others hold its results, so there is nothing to settle first.
  if (loss.is_close) fail_calls(loss);
}

// On one host, where the world has closed and so has no FailureDetector.
void Combiner::give_up_stopped_ranks(Time now) {
  proto::Ranks ranks = without(watch_.stopped_neighbours(now), council_.departed());
  std::erase_if(ranks, [this](uint16_t rank) {
    return is_waited_for(rank, loss_.has_value(), posted_calls(), settings_);
  });
  if (!ranks.empty()) council_.exclude(ranks);
}

void Combiner::fail_calls(const Failure& why) {
  council_.let_go_of_buffers();
  std::unique_lock lock(mutex_);
  set_failure(why);
  lock.unlock();
  notify();
}

void Combiner::finish(const Failure& why) {
  const bool closes = why.status == Status::kOk;
  const Failure for_others = closes                 ? closed_after(finished_calls(), settings_)
                             : is_local(why.status) ? as_seen_by_others(why, settings_)
                                                    : why;
  // The other hosts are told first, or they could hear of the consequences before the cause.
  closes || (has_started_ && markers_ == nullptr) ? world_.begin_close() : world_.begin_failing(for_others);
  if (markers_ != nullptr) markers_->wait_for_failure();
  Segment::RankState& mine = team_.mine();
  if (!mine.has_left) {
    mine.farewell = to_record(for_others);
    mine.goes_on = world_.roster().goes_on();
  }
  mine.has_left = true;
  for (Segment::RankState& state : team_.segment.states()) state.bell.ring();

  const Failure ending = closes ? Failure{Status::kAborted, "the communicator is closed"} : why;
  fail_calls(ending);
  council_.end(ending);
  rails_.begin_stopping(for_others);
  rails_.wait_until_stopped();
  world_.wait_until_stopped();
}

}  // namespace allsum::client
