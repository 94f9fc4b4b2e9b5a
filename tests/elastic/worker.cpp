// elastic-worker ID COUNT [join]: a rank that sums COUNT words at a time through every change of its job,
// until any rank gets SIGUSR1. After SIGTERM it leaves. It exits with 1 if a sum is wrong or the survivors
// disagree, and prints lines of NAME=NUMBER, whose times are CLOCK_MONOTONIC seconds.
#include <allsum/allsum.hpp>
#include <atomic>
#include <chrono>
#include <csignal>
#include <iostream>
#include <stdexcept>
#include <thread>
#include <utility>

#include "common/base/text.hpp"

namespace allsum::test {
namespace {

std::atomic<int> last_signal = 0;

std::string now() {
  return std::to_string(
      std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count());
}

// Linear in `id`, so that the sum over any ranks is the value for the sum of their ids.
uint64_t value_of(uint64_t id, uint64_t call, size_t index) {
  return id * (call * 1'000'003 + index * 7 + 1);
}

class Worker {
 public:
  Worker(uint64_t id, size_t count, bool joins)
      : id_(id),
        has_state_(!joins),
        buffers_(2, std::vector<uint64_t>(count)),
        comm_(joins ? Communicator::join() : Communicator()) {}

  void run() {
    for (bool has_changed = true, stops = false; !stops;) {
      try {
        if (has_changed) meet();
        stops = step();
        if (std::exchange(has_changed, false) || stops) report(stops ? "stopped_at=" : "summed_at=");
        if (!stops && last_signal == SIGTERM) return comm_.leave();
        has_changed = !stops && comm_.regroup();
      } catch (const Error& error) {
        if (error.status() != ALLSUM_PEER_LOST) throw;
        std::cout << cat("lost_at=", now(), " ", error.what(), "\n") << std::flush;
        const uint64_t finished = comm_.counters().calls;
        comm_.shrink();
        if (comm_.change().last_call != finished) throw std::runtime_error("a survivor lacks a call");
        has_changed = true;
      }
    }
  }

 private:
  // Compares the members' states, and gives that to the ranks that lack one.
  void meet() {
    struct Row {
      uint64_t id, has_state, sums, digest;
    };
    std::vector<Row> rows(comm_.world_size());
    rows[comm_.rank()] = {id_, has_state_ ? 1U : 0U, sums_, digest_};
    comm_.allreduce(rows.data(), rows.data(), rows.size() * 4, ALLSUM_UINT64, ALLSUM_SUM);
    ids_ = 0;
    for (const Row& row : rows) {
      ids_ += row.id;
      if (row.has_state == 0) continue;
      if (std::exchange(has_state_, true) && (row.sums != sums_ || row.digest != digest_))
        throw std::runtime_error(
            cat("worker ", row.id, " has made ", row.sums, " sums, and this one ", sums_));
      sums_ = row.sums;
      digest_ = row.digest;
    }
  }

  bool step() {
    // One rank is late now and then, so that the others' calls wait at the reducers.
    if (id_ == 2 && sums_ % 4 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::vector<Request> requests;
    for (uint64_t call = sums_; std::vector<uint64_t>& values : buffers_) {
      for (size_t index = 0; index < values.size(); ++index) values[index] = value_of(id_, call, index);
      ++call;
    }
    try {
      for (std::vector<uint64_t>& values : buffers_)
        requests.push_back(comm_.iallreduce(values.data(), values.data(), values.size()));
    } catch (const Error&) {
      // A call that was posted may have finished, and the next one gives the error again.
      if (requests.empty()) throw;
    }
    for (size_t index = 0; index < requests.size(); ++index) {
      requests[index].wait();
      take(buffers_[index]);
    }
    int32_t stops = last_signal == SIGUSR1 ? 1 : 0;
    comm_.allreduce(&stops, &stops, 1, ALLSUM_MAX);
    return stops != 0;
  }

  void take(const std::vector<uint64_t>& values) {
    for (size_t index = 0; index < values.size(); ++index) {
      if (values[index] != value_of(ids_, sums_, index))
        throw std::runtime_error(cat("sum ", sums_, " is wrong at ", index));
    }
    digest_ = digest_ * 31 + ids_;
    ++sums_;
  }

  void report(const char* event) const {
    std::cout << cat(event, now(), " generation=", comm_.change().generation, " rank=", comm_.rank(),
                     " world_size=", comm_.world_size(), " ids=", ids_, " hosts=", comm_.counters().hosts,
                     " sums=", sums_, " digest=", digest_, "\n")
              << std::flush;
  }

  uint64_t id_;
  bool has_state_;
  std::vector<std::vector<uint64_t>> buffers_;
  Communicator comm_;
  uint64_t ids_ = 0;  // summed over this generation
  uint64_t sums_ = 0;
  uint64_t digest_ = 0;
};

}  // namespace
}  // namespace allsum::test

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: elastic-worker ID COUNT [join]");
  for (const int number : {SIGUSR1, SIGTERM})
    std::signal(number, [](int got) { allsum::test::last_signal = got; });
  std::cout << "started_at=" + allsum::test::now() + "\n" << std::flush;
  allsum::test::Worker(std::stoull(argv[1]), std::stoul(argv[2]), argc > 3).run();
} catch (const allsum::Error& error) {
  std::cerr << allsum_status_name(error.status()) << ": " << error.what() << '\n';
  return 3;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
