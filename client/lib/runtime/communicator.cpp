#include "client/lib/runtime/communicator.hpp"

#include "client/lib/runtime/socket_control_io.hpp"
#include "common/net/clock.hpp"
#include "common/net/thread.hpp"

namespace allsum::client {
namespace {

using proto::Status;

constexpr Duration kTick = std::chrono::milliseconds(50);
constexpr uint64_t kCallThatNeverFinishes = UINT64_MAX;

}  // namespace

Communicator::Communicator(RuntimeSettings settings)
    : settings_(std::move(settings)),
      counters_(settings_.pool.size()),
      call_queue_(settings_,
                  {[this](size_t thread) { io_threads_[thread]->wake(); }, [this] { doorbell_.ring(); }}) {
  for (size_t index = 0; index < settings_.io_threads; ++index) {
    io_threads_.push_back(
        std::make_unique<IoThread>(index, settings_, call_queue_, counters_, [this] { doorbell_.ring(); }));
  }
  control_thread_ = net::start_thread("allsum-control", [this] { run(); });
}

Communicator::~Communicator() {
  request_stop(StopRequest::kAbort);
  if (control_thread_.joinable()) control_thread_.join();
}

void Communicator::abort() {
  request_stop(StopRequest::kAbort);
  call_queue_.wait(kCallThatNeverFinishes, std::nullopt);
}

void Communicator::close() {
  call_queue_.wait(call_queue_.posted_calls(), std::nullopt);
  request_stop(StopRequest::kClose);
  std::shared_future(has_stopped_).wait();
}

void Communicator::begin_exit() {
  request_stop(call_queue_.finished_calls() == call_queue_.posted_calls() ? StopRequest::kClose
                                                                          : StopRequest::kExit);
}

void Communicator::finish_exit() {
  control_thread_.join();
  io_threads_.clear();  // the CallQueue has failed by now, and wakes them no more
}

void Communicator::request_stop(StopRequest request) {
  // A more urgent request replaces a milder one, never the other way round.
  for (StopRequest current = stop_request_;
       current < request && !stop_request_.compare_exchange_weak(current, request);) {
  }
  doorbell_.ring();
}

void Communicator::run() {
  AwakeTime awake;
  SocketControlIo io(settings_, io_threads_);
  Membership membership(settings_, call_queue_, counters_, io, awake.at(net::now()));
  bool announced = false;
  try {
    while (!membership.has_ended()) {
      membership.set_time(awake.at(net::now()));
      io.deliver(membership);
      const StopRequest request = stop_request_;
      if (request == StopRequest::kClose) membership.close();
      if (request == StopRequest::kExit)
        membership.give_up({Status::kAborted, "the process is exiting with calls in flight"});
      if (request == StopRequest::kAbort)
        membership.give_up({Status::kAborted, "the communicator was aborted"});
      membership.tick();
      if (membership.has_started() && !std::exchange(announced, true)) started_.set_value(true);
      if (!membership.has_ended()) io.wait(doorbell_, kTick);
    }
  } catch (const std::exception& error) {
    membership.give_up({Status::kSystemError, error.what()});
  }
  io.flush_and_close();
  if (!announced) started_.set_value(false);
  stopped_.set_value();
}

}  // namespace allsum::client
