// Times and checks one row of the table. Every rank takes part, and all get the same figures.
#pragma once

#include <optional>
#include <vector>

#include "client/cli/bench/backend.hpp"
#include "client/cli/bench/options.hpp"
#include "client/cli/bench/progress.hpp"

namespace allsum::cli {

struct Timing {
  double mean_seconds = 0;  // of one call, or of all of a replay's buckets
  double p50_seconds = 0;
  double p99_seconds = 0;
  uint64_t iterations = 0;
};

// With several jobs, the mean and p50 are averaged over them, and p99 is the worst one's.
struct Measurement : Timing {
  std::vector<Timing> jobs;
  double wire_bytes = 0;  // what one rank sent for one call
  double pool_gbps = 0;   // of payload from all ranks
  double cpu_share = 0;   // of the busiest thread of any rank
  double algbw = 0;       // GB/s
  double busbw = 0;
  std::optional<uint64_t> wrong;        // elements, on all ranks together; nothing if unchecked
  std::vector<ReducerTraffic> traffic;  // of all ranks during the timed iterations
};

struct ResultRow {
  Collective call;
  size_t bytes = 0;
  proto::Wire wire = proto::Wire::kExact;  // in a replay, that of its large buckets
  double wire_share = 1;                   // the bytes that cross the network for one of the buffer's
  std::optional<Measurement> out_of_place;
  Measurement in_place;
  std::optional<Measurement> step;  // a replay with its gaps; `in_place` has it without
};

// What all rows of a run share. The timed calls go through `backend`, and the communicators synchronise the
// ranks and gather their figures.
struct RunContext {
  const BenchOptions& options;
  BenchBackend& backend;
  Communicator& comm;       // this rank's job
  Communicator& all_ranks;  // of all jobs, job after job
  ProgressLine progress{all_ranks.rank() == 0};
  std::optional<double> seconds_each;   // how long to time each mode, in place of a number of iterations
  std::vector<std::vector<int>> nodes;  // the ranks of each, for GPU memory only
  bool crosses_wire = true;             // one rank, or one node, rounds nothing
};

// The bytes that a BenchBackend needs for the largest of `calls`.
size_t memory_needed(const BenchOptions& options, std::span<const Collective> calls, int world_size);

ResultRow measure(const Collective& call, RunContext& run);

}  // namespace allsum::cli
