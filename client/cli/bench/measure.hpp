// Times and checks one row of the table. Every rank takes part, and all get the same figures.
#pragma once

#include <optional>
#include <vector>

#include "client/cli/bench/backend.hpp"
#include "client/cli/bench/options.hpp"

namespace allsum::cli {

struct Measurement {
  double mean_seconds = 0;  // of one call
  double median_seconds = 0;
  double algbw = 0;  // GB/s
  double busbw = 0;
  std::optional<uint64_t> wrong;  // elements, on all ranks together; nothing if unchecked
  std::vector<Traffic> traffic;   // of all ranks during the timed iterations
};

struct Row {
  Call call;
  size_t bytes = 0;
  std::optional<Measurement> out_of_place;
  Measurement in_place;
};

// What a Backend must hold for any of these calls.
size_t memory_needed(const BenchOptions& options, std::span<const Call> calls, int world_size);

// `comm` lines the ranks up and gathers their figures.
Row measure(const BenchOptions& options, const Call& call, Backend& backend, Communicator& comm);

}  // namespace allsum::cli
