// Whether a run measured the pool, or only the machine that ran the workers.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/bench/backend.hpp"
#include "client/cli/bench/progress.hpp"

namespace allsum::cli {

// How near this process's threads have been to having no time to spare, since this was made.
class ThreadLoad {
 public:
  // For the busiest thread, the share of the time in which it ran or waited for a core.
  double busiest_share() const;

 private:
  static std::map<std::string, double> runnable_seconds();

  std::map<std::string, double> before_ = runnable_seconds();
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Rates of payload, from all ranks together.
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
// A name for a further communicator, the same on every rank and on no other launch.
std::string agree_on_name(Communicator& comm);
// Loads the whole pool, and then each reducer alone. Nothing if one of them fails meanwhile.
std::optional<PoolProbe> probe_pool(Communicator& comm, const std::vector<ReducerTraffic>& reducers,
                                    size_t buffer_bytes, ProgressLine& progress);

bool is_on_this_machine(const std::vector<ReducerTraffic>& reducers);

// From all else that `generator` holds. `link_gbps` is its machine's, if the user gave that.
LoadGenerator::Limit find_limit(const LoadGenerator& generator, std::optional<double> link_gbps);

}  // namespace allsum::cli
