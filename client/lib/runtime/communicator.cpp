#include "client/lib/runtime/communicator.hpp"

#include "common/net/clock.hpp"

namespace allsum::client {
namespace {

using proto::Status;

constexpr Duration kTick = std::chrono::milliseconds(50);
// For what no descriptor announces: the lookup of a name, lanes to hand over, and the steps of closing.
constexpr Duration kPoll = std::chrono::milliseconds(2);

}  // namespace

Communicator::Communicator(RuntimeSettings settings)
    : settings_(std::move(settings)),
      call_queue_(settings_,
                  {[this](size_t thread) { lane_groups_[thread].wake(); }, [this] { doorbell_.ring(); },
                   [this] {
                     if (host::Bell* bell = bell_) bell->ring();
                   }}),
      membership_(settings_, call_queue_, counters_, io_, awake_.at(net::now())) {
  for (IoThread* thread :
       context_->io_threads(settings_.io_threads, settings_.reducers.size() + settings_.own_reducers.size(),
                            settings_.socket_tuning.busy_poll_microseconds)) {
    lane_groups_.emplace_back(lane_groups_.size(), *thread, settings_, call_queue_, counters_);
    usage_meter_.add_thread(*thread);
  }
  has_stopped_ = context_->serve({[this](std::vector<pollfd>& entries) { watch(entries); },
                                  [this](std::span<const pollfd> entries) { return step(entries); }});
}

Communicator::~Communicator() {
  request_stop(StopRequest::kAbort);
  wait_until_stopped();
}

void Communicator::abort() {
  request_stop(StopRequest::kAbort);
  call_queue_.wait_for_failure();
}

void Communicator::close() {
  call_queue_.wait(call_queue_.posted_calls(), std::nullopt);
  begin_close();
  wait_until_stopped();
}

void Communicator::begin_failing(const proto::Failure& failure) {
  if (stop_request_ == StopRequest::kFail) return;
  requested_failure_ = failure;
  request_stop(StopRequest::kFail);
}

void Communicator::begin_exit() {
  request_stop(call_queue_.finished_calls() == call_queue_.posted_calls() ? StopRequest::kClose
                                                                          : StopRequest::kExit);
}

void Communicator::request_stop(StopRequest request) {
  // A more urgent request replaces a milder one, never the other way round.
  for (StopRequest current = stop_request_;
       current < request && !stop_request_.compare_exchange_weak(current, request);) {
  }
  doorbell_.ring();
}

void Communicator::watch(std::vector<pollfd>& entries) {
  io_.watch(entries);
  entries.push_back({doorbell_.fd(), POLLIN, 0});
}

std::optional<Duration> Communicator::step(std::span<const pollfd> entries) {
  if (!entries.empty() && entries.back().revents != 0) doorbell_.clear();
  io_.note_ready(entries);
  try {
    run_membership();
  } catch (const std::exception& error) {
    membership_.give_up({Status::kSystemError, error.what()});
  }
  if (started_ && (membership_.has_started() || membership_.has_ended())) {
    shares_hosts_ = membership_.shares_hosts();
    std::exchange(started_, std::nullopt)->set_value(membership_.has_started());
  }
  if (!membership_.is_ending()) return io_.needs_polling() ? kPoll : kTick;
  if (!io_.flush_and_close() || !membership_.has_ended()) return kPoll;
  usage_meter_.finish();
  return std::nullopt;
}

void Communicator::run_membership() {
  membership_.set_time(awake_.at(net::now()));
  if (!membership_.is_ending()) io_.deliver(membership_);
  const StopRequest request = stop_request_;
  if (request == StopRequest::kClose) membership_.close();
  if (request == StopRequest::kExit) membership_.give_up({Status::kAborted, kExitingText});
  if (request == StopRequest::kAbort) membership_.give_up({Status::kAborted, kAbortedText});
  if (request == StopRequest::kFail) membership_.fail(requested_failure_);
  if (double share = requested_pool_share_; share > 0) {
    membership_.set_pool_share(share);
    requested_pool_share_.compare_exchange_strong(share, 0);
  }
  membership_.tick();
  usage_meter_.tick(net::now());
}

}  // namespace allsum::client
