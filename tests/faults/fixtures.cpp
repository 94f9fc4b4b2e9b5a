#include "tests/faults/fixtures.hpp"

#include <stdexcept>

#include "common/base/text.hpp"

namespace allsum::test {
namespace {

void require_same(const std::string& difference, size_t rank) {
  if (!difference.empty()) throw std::runtime_error(cat("rank ", rank, " has a wrong value: ", difference));
}

}  // namespace

void sleep_for(double seconds) { std::this_thread::sleep_for(Seconds(seconds)); }

// One lane for each rank, so that a rank and a direction name one stream of a relay.
RelayedPool::RelayedPool(int size) : Pool(size, {"--threads", "1"}) {
  for (int index = 0; index < size; ++index) relays_.emplace_back((*this)[index].address());
}

std::string RelayedPool::servers() const {
  std::string list;
  for (const Relay& relay : relays_) list += relay.address() + ",";
  return list;
}

void RelayedPool::hold_answers(int rank) {
  for (Relay& relay : relays_) relay.hold_answers(rank);
}

void RelayedPool::block(const Relay::Block& block) {
  for (Relay& relay : relays_) relay.block(block);
}

void RelayedPool::unblock() {
  for (Relay& relay : relays_) relay.unblock();
}

CallOnAllRanks::CallOnAllRanks(Ranks& ranks, const InputTable& table, const Shape& shape) {
  for (int rank = 0; rank < ranks.size(); ++rank) calls_.emplace_back(ranks[rank], table, shape);
}

void CallOnAllRanks::finish(size_t rank) { require_same(calls_[rank].finish(), rank); }

void CallOnAllRanks::finish() {
  for (size_t rank = 0; rank < calls_.size(); ++rank) {
    if (calls_[rank].is_pending()) finish(rank);
  }
}

std::vector<Outcome> CallOnAllRanks::outcomes() {
  return on_each_rank(static_cast<int>(calls_.size()), [this](int rank) { finish(rank); });
}

void check_allreduce(Ranks& ranks) {
  CallOnAllRanks(ranks, InputTable(ranks.size()), {.count = 100'000, .wire = ALLSUM_ON_EXACT}).finish();
}

Ranks running_job(const std::string& servers, int size) {
  Ranks ranks(servers, size);
  check_allreduce(ranks);
  return ranks;
}

Outcome outcome_of(const std::function<void()>& body) {
  return on_each_rank(1, [&](int) { body(); })[0];
}

void wait_for_reducers(Ranks& ranks, int count) {
  for (int rank = 0; rank < ranks.size(); ++rank) {
    wait_until(cat("rank ", rank, " to use ", count, " reducers"),
               [&] { return ranks[rank].counters().reducers_in_use == count; });
  }
}

uint64_t bytes_from(const Communicator& comm, const std::string& address) {
  int index = 0;
  while (comm.reducer_counters(index).address != address) ++index;
  return comm.reducer_counters(index).bytes_received;
}

BackgroundLoad::BackgroundLoad(Ranks& ranks) : workload_(ranks.size(), 256 << 10) {
  const auto work = [this](Communicator& comm, int rank) {
    std::string first_difference;
    int32_t stop = 0;
    for (uint64_t step = 0; stop == 0; ++step) {
      const std::string difference = workload_.step(comm, step);
      if (first_difference.empty()) first_difference = difference;
      stop = stopping_ ? 1 : 0;
      comm.allreduce(&stop, &stop, 1, ALLSUM_MAX);
      if (rank == 0) ++steps_;
    }
    require_same(first_difference, rank);
  };
  running_ = std::async(std::launch::async, [&ranks, work] { ranks.run(work); });
  wait_for_progress();
}

BackgroundLoad::~BackgroundLoad() {
  stopping_ = true;
  running_.wait();
}

void BackgroundLoad::wait_for_progress() {
  wait_until("the job to go on", [this, target = steps_ + 5] {
    if (running_.wait_for(Seconds(0)) == std::future_status::ready) running_.get();
    return steps_ >= target;
  });
}

void BackgroundLoad::finish() {
  stopping_ = true;
  running_.get();
}

Warnings::Warnings() {
  allsum_set_log_callback(
      [](allsum_log_level level, const char* line, void* user) {
        auto& self = *static_cast<Warnings*>(user);
        const std::lock_guard lock(self.mutex_);
        if (level == ALLSUM_LOG_WARNING) self.lines_.emplace_back(line);
      },
      this);
}

Warnings::~Warnings() { allsum_set_log_callback(nullptr, nullptr); }

std::vector<std::string> Warnings::of_rank(int rank) const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> lines = lines_;
  std::erase_if(lines,
                [rank](const std::string& line) { return !line.starts_with(cat("rank ", rank, ":")); });
  return lines;
}

std::string Warnings::all() const {
  const std::lock_guard lock(mutex_);
  std::string text;
  for (const std::string& line : lines_) text += line + "\n";
  return text;
}

Environment rank_environment(const std::string& servers, const std::string& job, int rank, int world_size,
                             Environment extra) {
  extra.insert({{"ALLSUM_SERVERS", servers},
                {"ALLSUM_JOB", job},
                {"RANK", cat(rank)},
                {"WORLD_SIZE", cat(world_size)}});
  return extra;
}

Communicator join_with(const Environment& environment) {
  const ScopedEnvironment scope(environment);
  Options options;
  options.timeout_seconds = 60;
  return Communicator(options);
}

std::deque<WorkerProcess> start_workers(const std::string& servers, const std::string& job, int world_size,
                                        const Environment& extra) {
  std::deque<WorkerProcess> workers;
  for (int rank = 0; rank < world_size; ++rank) workers.emplace_back(servers, job, rank, world_size, extra);
  for (Process& worker : workers) worker.wait_for_output("calls=");
  return workers;
}

}  // namespace allsum::test
