// What the fault tests share: a pool behind relays, a call on every rank, and the library's warnings.
#pragma once

#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "tests/faults/relay.hpp"
#include "tests/faults/workload.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/reducer.hpp"

namespace allsum::test {

// For tests that wait for the silence limit. A shorter one could expire by accident on a loaded machine.
inline const Environment kShortSilence = {{"ALLSUM_SILENCE", "2"}};

// Only for letting one of the product's time limits pass. To wait for a state, use wait_until.
void sleep_for(double seconds);

class RelayedPool : private Pool {
 public:
  explicit RelayedPool(int size);

  using Pool::operator[];
  Relay& relay(size_t index) { return relays_[index]; }
  std::string servers() const;
  // These do the same on every relay.
  void hold_answers(int rank);
  void block(const Relay::Block& block);
  void unblock();

 private:
  std::deque<Relay> relays_;
};

// The same checked call, posted on every rank.
class CallOnAllRanks {
 public:
  CallOnAllRanks(Ranks& ranks, const InputTable& table, const Shape& shape);

  CheckedCall& operator[](size_t rank) { return calls_[rank]; }
  // Throws if a call fails or a value is wrong.
  void finish(size_t rank);
  void finish();
  std::vector<Outcome> outcomes();

 private:
  std::deque<CheckedCall> calls_;
};

// An all-reduce over all reducers. Throws unless every rank gets the right values.
void check_allreduce(Ranks& ranks);
// A job that has made one all-reduce, so that all its lanes are open.
Ranks running_job(const std::string& servers, int size);
Outcome outcome_of(const std::function<void()>& body);
// Until every rank has that many in use.
void wait_for_reducers(Ranks& ranks, int count);
// The bytes that this rank has received from the reducer at `address`.
uint64_t bytes_from(const Communicator& comm, const std::string& address);

// Runs the workload on every rank in the background.
class BackgroundLoad {
 public:
  explicit BackgroundLoad(Ranks& ranks);
  ~BackgroundLoad();

  // These throw if a rank has failed or seen a wrong value.
  void wait_for_progress();
  void finish();

 private:
  Workload workload_;
  std::atomic<uint64_t> steps_ = 0;
  std::atomic<bool> stopping_ = false;
  std::shared_future<void> running_;
};

// Collects the library's warnings for a scope.
class Warnings {
 public:
  Warnings();
  ~Warnings();

  std::vector<std::string> of_rank(int rank) const;
  std::string all() const;

 private:
  mutable std::mutex mutex_;
  std::vector<std::string> lines_;
};

// A running job on a pool of its own, with `settings` in the environment.
template <class PoolType>
struct JobOn {
  JobOn(int reducers, int size, const Environment& settings = {})
      : environment(settings), pool(reducers), ranks(running_job(pool.servers(), size)) {}

  ScopedEnvironment environment;
  Warnings warnings;
  PoolType pool;
  Ranks ranks;
};
using DirectJob = JobOn<Pool>;
// Its sizes are fixed, so that its view changes only by the test's faults.
struct RelayedJob : JobOn<RelayedPool> {
  RelayedJob(int reducers, int size, Environment settings = {})
      : JobOn(reducers, size, with_fixed_sizes(std::move(settings))) {}

  static Environment with_fixed_sizes(Environment settings) {
    settings.insert({{"ALLSUM_CHUNK", "16K"}, {"ALLSUM_LANES", "2"}});
    return settings;
  }
};

// What a launcher gives one rank.
Environment rank_environment(const std::string& servers, const std::string& job, int rank, int world_size,
                             Environment extra = {});

// Joins as a process with these variables would, so that it meets ranks that are processes.
Communicator join_with(const Environment& environment);

struct WorkerProcess : Process {
  WorkerProcess(const std::string& servers, const std::string& job, int rank, int world_size,
                const Environment& extra = {})
      : Process({built("bin/checked-worker")}, rank_environment(servers, job, rank, world_size, extra)) {}
};

// A checked-worker process for each rank, all making calls by the time it returns.
std::deque<WorkerProcess> start_workers(const std::string& servers, const std::string& job, int world_size,
                                        const Environment& extra = {});

}  // namespace allsum::test
