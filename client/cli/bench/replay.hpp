// A training step as the network sees it: buckets of gradients, with compute between them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "client/cli/input/models.hpp"

namespace allsum::cli {

struct Bucket {
  uint64_t count = 0;  // elements
  double gap = 0;      // seconds of compute before it is ready
};

struct StepReplay {
  std::string name;
  std::vector<Bucket> buckets;

  uint64_t count() const;
  double compute_seconds() const;
  // Scales the gaps to this sum. If all are zero, it first derives them from the buckets' sizes.
  void set_compute_seconds(double seconds);
};

// Fills buckets from the last tensor to the first, as PyTorch's DistributedDataParallel does.
StepReplay replay_of(const Model& model, uint64_t element_bytes, uint64_t bucket_bytes);

// `source` is a file's name, or sizes between commas. Throws std::invalid_argument.
StepReplay read_replay(const std::string& source, uint64_t element_bytes);

}  // namespace allsum::cli
