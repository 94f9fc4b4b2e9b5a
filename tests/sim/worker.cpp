#include "tests/sim/worker.hpp"

namespace allsum::sim {

void SimWorker::run_program() {
  SimCommunicator& comm = current();
  std::vector<uint64_t>& digests = outcome_.digests;
  while (digests.size() < comm.calls().finished_calls()) digests.push_back(collect());
  const bool has_finished = comm.membership().has_started() && digests.size() == spec_.steps.size();
  if (comm.calls().has_failed() && !has_finished) {
    outcome_.failure = comm.calls().failure();
    take_back_buffers();
    comm.close();
  }
  if (comm.membership().has_ended()) {
    outcome_.ended_at = outcome_.failure ? comm.failed_at() : sim_.clock.now;
    is_over_ = true;
  } else if (has_finished) {
    close();
  } else if (comm.membership().has_started() && !outcome_.failure) {
    while (in_flight() < spec_.calls_in_flight && digests.size() + in_flight() < spec_.steps.size() &&
           post(spec_.steps[digests.size() + in_flight()])) {
    }
  }
}

void SimWorker::close() {
  SimCommunicator& comm = current();
  if (comm.is_stopping()) return;
  sim_.trace("worker ", index_, spec_.aborts ? " aborts" : " closes");
  outcome_.closing_at = sim_.clock.now;
  outcome_.reducers_in_use = comm.reducers_in_use();
  spec_.aborts ? comm.abort() : comm.close();
  sim_.on_moment(Moment::kClose);
}

}  // namespace allsum::sim
