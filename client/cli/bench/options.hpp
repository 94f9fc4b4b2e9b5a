// allsum bench's flags, and the calls that they ask for.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cli/bench/backend.hpp"
#include "client/cli/bench/replay.hpp"
#include "client/cli/command.hpp"
#include "proto/wire.hpp"

namespace allsum::cli {

struct BenchOptions {
  std::optional<uint64_t> min_bytes;
  std::optional<uint64_t> max_bytes;
  uint64_t step_bytes = uint64_t{1} << 20;
  int step_factor = 1;
  std::vector<uint64_t> listed_sizes;

  std::vector<proto::Kind> kinds = {proto::Kind::kAllReduce};
  std::vector<proto::Dtype> dtypes = {proto::Dtype::kFloat32};
  std::vector<proto::Op> ops = {proto::Op::kSum};
  std::optional<int> root = 0;  // nothing for every rank in turn
  bool in_place_only = false;
  bool cuda = false;

  std::optional<Model> model;
  std::optional<std::string> buckets;
  std::optional<uint64_t> bucket_bytes;
  std::optional<double> compute_seconds;
  std::optional<StepReplay> replay;  // made from the four above

  int iterations = 20;
  std::optional<Seconds> duration;  // of all timings together, in place of `iterations`
  int warmups = 1;
  int calls_per_iteration = 1;
  int cycles = 1;
  int checks = 1;
  int seed = 0;
  bool blocking = false;
  std::optional<allsum_op> across_ranks = ALLSUM_AVG;  // combines the ranks' times; nothing takes rank 0's
  proto::Wire wire = proto::Wire::kExact;  // of the communicator; small calls and others stay exact
  std::optional<proto::Wire> wire_flag;

  std::optional<int> workers;
  int jobs = 1;
  std::optional<int> reducers;
  std::optional<std::string> servers;
  std::optional<Seconds> timeout;

  std::optional<double> link_gbps;
  bool skip_probe = false;

  bool json = false;
  std::string json_file;
  std::string html_file;
};

// The flags store their values in `o`.
std::vector<Flag> bench_flags(BenchOptions& o);

// Fills `o.replay` if the flags ask for one. Throws std::invalid_argument.
void prepare_replay(BenchOptions& o);

// The rows of one cycle. Throws std::invalid_argument where the flags do not fit together.
std::vector<Collective> list_calls(const BenchOptions& options, int world_size);

// Whether one of the buffers has a part for each rank.
constexpr bool is_sharded(proto::Kind kind) {
  return kind == proto::Kind::kReduceScatter || kind == proto::Kind::kAllGather;
}

// The larger buffer's size, which is what nccl-tests calls the size.
constexpr size_t whole_bytes(const Collective& call, int world_size) {
  return call.count * proto::size_of(call.dtype) *
         (is_sharded(call.kind) ? static_cast<size_t>(world_size) : 1);
}

}  // namespace allsum::cli
