#include "client/cli/bench/generator.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <set>

#include "client/cli/bench/times.hpp"
#include "common/base/random.hpp"
#include "common/base/text.hpp"
#include "common/net/address.hpp"

namespace allsum::cli {
namespace {

constexpr double kSaturated = 0.88;  // the share of a thread's time, or of a link's rate, that counts as all
// If the reducers' rates alone add up to this many times the whole pool's, a shared link holds them back.
constexpr double kUnusedReserve = 1.25;
constexpr double kProbeSeconds = 0.3;
constexpr double kProbeJoinSeconds = 10;
constexpr size_t kProbeCalls = 4;  // in flight

// The slowest rank's time to reduce `elements`. With ALLSUM_MAX no value turns zero and stays off the wire.
double time_elements(Communicator& comm, std::vector<float>& buffer, size_t elements) {
  const size_t count = std::min(buffer.size(), elements) / kProbeCalls;
  std::array<std::optional<Request>, kProbeCalls> calls;
  comm.barrier();
  const Clock::time_point start = Clock::now();
  for (size_t done = 0, slot = 0; done < elements; done += count, slot = (slot + 1) % kProbeCalls) {
    if (calls[slot]) calls[slot]->wait();
    float* data = &buffer[slot * count];
    calls[slot] = comm.iallreduce(data, data, std::min(count, elements - done), ALLSUM_MAX);
  }
  for (const auto& call : calls) {
    if (call) call->wait();
  }
  double seconds = seconds_since(start);
  comm.allreduce(&seconds, &seconds, 1, ALLSUM_MAX);
  return seconds;
}

// Repeats with more data until a pass lasts kProbeSeconds, so that the rate is steady on any link.
double steady_gbps(Communicator& comm, std::vector<float>& buffer) {
  for (double elements = 16 << 10;;) {
    const double seconds = time_elements(comm, buffer, static_cast<size_t>(elements));
    if (seconds >= kProbeSeconds) return elements * sizeof(float) * 8e-9 * comm.world_size() / seconds;
    elements *= std::clamp(1.5 * kProbeSeconds / seconds, 1.5, 8.0);
  }
}

}  // namespace

std::map<std::string, double> ThreadLoad::runnable_seconds() {
  std::map<std::string, double> seconds;
  std::error_code no_proc;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", no_proc)) {
    double running = 0, waiting = 0;
    if (std::ifstream(thread.path() / "schedstat") >> running >> waiting)
      seconds[thread.path()] = (running + waiting) / 1e9;
  }
  return seconds;
}

double ThreadLoad::busiest_share() const {
  double most = 0;
  for (const auto& [thread, seconds] : runnable_seconds()) {
    if (const auto found = before_.find(thread); found != before_.end())
      most = std::max(most, seconds - found->second);
  }
  return std::min(most / seconds_since(start_), 1.0);
}

double PoolProbe::sum_alone_gbps() const {
  double sum = 0;
  for (const ReducerRate& reducer : alone) sum += reducer.gbps;
  return sum;
}

int count_machines(Communicator& comm) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const uint64_t mine = std::hash<std::string_view>()(name.data());
  std::vector<uint64_t> all(static_cast<size_t>(comm.world_size()));
  comm.allgather(&mine, all.data(), 1);
  return static_cast<int>(std::set(all.begin(), all.end()).size());
}

std::string agree_on_name(Communicator& comm) {
  uint64_t number = random_value<uint64_t>();
  comm.broadcast(&number, &number, 1, 0);
  return cat("bench-", number);
}

std::optional<PoolProbe> probe_pool(Communicator& comm, const std::vector<ReducerTraffic>& reducers,
                                    size_t buffer_bytes, ProgressLine& progress) {
  std::vector<float> buffer(buffer_bytes / sizeof(float), 1.0F);
  progress.show("loading the whole pool");
  PoolProbe probe{steady_gbps(comm, buffer)};
  for (const ReducerTraffic& reducer : reducers) {
    if (reducer.sent == 0) continue;
    progress.show(cat("loading reducer ", probe.alone.size() + 1, " of ", reducers.size(), " alone"));
    const std::string name = agree_on_name(comm);
    Options join_options;
    join_options.servers = reducer.address.c_str();
    join_options.job = name.c_str();
    join_options.timeout_seconds = kProbeJoinSeconds;
    double gbps = 0;
    try {
      Communicator alone(join_options);
      gbps = steady_gbps(alone, buffer);
    } catch (const Error&) {
      gbps = 0;  // a failed probe does not fail the run
    }
    comm.allreduce(&gbps, &gbps, 1, ALLSUM_MIN);
    if (gbps == 0) return std::nullopt;
    probe.alone.push_back({reducer.address, gbps});
  }
  return probe;
}

bool is_on_this_machine(const std::vector<ReducerTraffic>& reducers) {
  return std::ranges::all_of(reducers, [](const ReducerTraffic& reducer) {
    const config::Endpoint endpoint = config::parse_endpoint("a reducer's address", reducer.address);
    try {
      return std::ranges::any_of(net::resolve(endpoint), net::is_loopback);
    } catch (const std::runtime_error&) {
      return false;
    }
  });
}

LoadGenerator::Limit find_limit(const LoadGenerator& generator, std::optional<double> link_gbps) {
  using Limit = LoadGenerator::Limit;
  if (link_gbps && generator.gbps >= kSaturated * *link_gbps) return Limit::kLink;
  if (generator.cpu_share >= kSaturated) return Limit::kCpu;
  if (!generator.probe) return Limit::kUnknown;
  if (generator.probe->sum_alone_gbps() >= kUnusedReserve * generator.gbps) return Limit::kLink;
  return generator.probe->alone.size() > 1 || link_gbps ? Limit::kPool : Limit::kUnknown;
}

}  // namespace allsum::cli
