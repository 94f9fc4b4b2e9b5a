// Finds whether a run's bottleneck was the pool or the load generator, the machine that ran the workers.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/bench/backend.hpp"
#include "client/cli/bench/progress.hpp"

namespace allsum::cli {

// Measures the CPU load of this process's threads, from its construction on.
class ThreadLoad {
 public:
  // For the busiest thread, the share of the time in which it ran or waited for a core.
  double busiest_share() const;

 private:
  static std::map<std::string, double> runnable_seconds();

  std::map<std::string, double> before_ = runnable_seconds();
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Payload rates from all ranks together: into the whole pool, and into each reducer alone.
struct PoolProbe {
  struct ReducerRate {
    std::string address;
    double gbps;
  };
  double whole_gbps = 0;
  std::vector<ReducerRate> alone;

  double sum_alone_gbps() const;
};

struct LoadGenerator {
  enum class Limit { kUnknown, kPool, kLink, kCpu, kSharedMachine };
  Limit limit = Limit::kUnknown;
  double cpu_share = 0;  // during the largest calls
  double gbps = 0;       // the most payload that one machine sent
  std::optional<PoolProbe> probe;

  bool is_bottleneck() const { return limit != Limit::kUnknown && limit != Limit::kPool; }
};

// All ranks of `comm` call these three together.
int count_machines(Communicator& comm);
// Returns a random job name for a further communicator, the same on every rank.
std::string agree_on_name(Communicator& comm);
// Loads the whole pool, and then each reducer alone. Returns nothing if a reducer fails meanwhile.
std::optional<PoolProbe> probe_pool(Communicator& comm, const std::vector<ReducerTraffic>& reducers,
                                    size_t buffer_bytes, ProgressLine& progress);

bool is_on_this_machine(const std::vector<ReducerTraffic>& reducers);

// Decides from the generator's other fields. `link_gbps` is its machine's link rate, if the user gave one.
LoadGenerator::Limit find_limit(const LoadGenerator& generator, std::optional<double> link_gbps);

}  // namespace allsum::cli
