#include "client/cli/bench/generator.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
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
// Latency dominates smaller calls, so they say nothing about the pool's rate.
constexpr size_t kLeastProbeBytes = size_t{1} << 20;
constexpr size_t kMostProbeBytes = size_t{16} << 20;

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

// Fills in the generator's rates. If a reducer fails meanwhile, none has a rate of its own.
void probe_pool(LoadGenerator& generator, RunContext& run, const std::vector<ReducerTraffic>& reducers,
                size_t buffer_bytes) {
  Communicator& comm = run.all_ranks;
  std::vector<float> buffer(buffer_bytes / sizeof(float), 1.0F);
  run.progress.show("loading the whole pool");
  generator.gbps = std::max(generator.gbps, steady_gbps(comm, buffer));
  for (const ReducerTraffic& reducer : reducers) {
    if (reducer.sent == 0) continue;
    run.progress.show(cat("loading reducer ", generator.alone.size() + 1, " of ", reducers.size(), " alone"));
    const std::string name = agree_on_name(comm);
    Options join_options;
    join_options.servers = reducer.address.c_str();
    join_options.host_id = join_options.own_reducers = "";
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
    if (gbps == 0) return generator.alone.clear();
    generator.alone.push_back({reducer.address, gbps});
    generator.sum_alone_gbps += gbps;
  }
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

// `link_gbps` is the link rate of the generator's machine, if the user gave one.
LoadGenerator::Limit find_limit(const LoadGenerator& generator, std::optional<double> link_gbps) {
  using Limit = LoadGenerator::Limit;
  if (link_gbps && generator.gbps >= kSaturated * *link_gbps) return Limit::kLink;
  if (generator.cpu_share >= kSaturated) return Limit::kCpu;
  if (generator.alone.empty()) return Limit::kUnknown;
  if (generator.sum_alone_gbps >= kUnusedReserve * generator.gbps) return Limit::kLink;
  return generator.alone.size() > 1 || link_gbps ? Limit::kPool : Limit::kUnknown;
}

}  // namespace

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

LoadGenerator examine_generator(RunContext& run, const ResultRow& largest, int machines,
                                const std::vector<ReducerTraffic>& reducers) {
  LoadGenerator generator{.cpu_share = largest.in_place.cpu_share,
                          .gbps = largest.in_place.pool_gbps / machines};
  if (machines == 1) {
    // Only rank 0 resolves the reducers' names, since all ranks must take the same branch below.
    int is_shared = run.all_ranks.rank() == 0 && is_on_this_machine(reducers) ? 1 : 0;
    run.all_ranks.broadcast(&is_shared, &is_shared, 1, 0);
    if (is_shared != 0) {
      generator.limit = LoadGenerator::Limit::kSharedMachine;
      return generator;
    }
    if (!run.options.skip_probe && !run.options.cuda && largest.bytes >= kLeastProbeBytes)
      probe_pool(generator, run, reducers, std::min(largest.bytes, kMostProbeBytes));
  }
  // A full link is a fault of the generator only where one machine stands in for several workers.
  const bool stands_in = machines == 1 || (machines < run.all_ranks.world_size() && !run.options.cuda);
  generator.limit = find_limit(generator, stands_in ? run.options.link_gbps : std::nullopt);
  return generator;
}

}  // namespace allsum::cli
