// The benchmark's inputs and the results that they must give, bit for bit.
//
// A column holds one value for each rank, and a hash of its position gives each element one of 1,024 columns.
// So a check costs the same at any world size, and no stretch of a buffer repeats another, which would hide a
// misplaced chunk. On the int8 wire a result depends on its whole group, so there the hash gives each group
// one of 32 sets of columns, in one of 32 orders. The arithmetic here shares no code with the reducers'.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "proto/wire.hpp"

namespace allsum::cli {

class TestPattern {
 public:
  static constexpr size_t kGroup = 32;  // elements that share a scale on the int8 wire

  struct Spec {
    proto::Dtype dtype;
    proto::Op op;
    int world_size;
    uint64_t seed;
    proto::Wire wire = proto::Wire::kExact;  // the one that the call really takes
    // The ranks of each GPU node. NCCL adds them in its own order, so they get values whose sums are exact.
    std::span<const std::vector<int>> nodes;
  };

  static TestPattern input(const Spec& spec, int rank);
  static TestPattern reduction(const Spec& spec);

  // Writes the elements from position `first` on. On the int8 wire that is where a group starts, and a short
  // group at the end of `out` is the call's last.
  void generate(uint64_t first, std::span<std::byte> out) const;

 private:
  static constexpr int kColumnBits = 10;

  explicit TestPattern(const Spec& spec) : spec_(spec) {}
  size_t column_at(uint64_t position) const;
  template <class Word>
  void generate_as(uint64_t first, std::span<std::byte> out) const;

  Spec spec_;
  bool is_reduction_ = false;
  std::array<uint64_t, size_t{1} << kColumnBits> columns_{};  // each element's bits
};

// How often the inputs can be reduced in place, each result feeding the next, before they reach Inf or zero.
int safe_repeats(const TestPattern::Spec& spec);

}  // namespace allsum::cli
