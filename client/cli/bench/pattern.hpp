// The benchmark's inputs and the results that they must give, bit for bit.
//
// A column holds one value for each rank, and a hash of its position gives each element one of 1,024 columns.
// So a check costs the same at any world size, and no stretch of a buffer repeats another, which would hide a
// misplaced chunk. The arithmetic here shares no code with the reducers'.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "proto/types.hpp"

namespace allsum::cli {

class TestPattern {
 public:
  struct Spec {
    proto::Dtype dtype;
    proto::Op op;
    int world_size;
    uint64_t seed;
    proto::Dtype wire;       // `dtype`, or the narrower type that its values are rounded to on the way
    bool any_order = false;  // use values that never need rounding, since NCCL adds in its own order
  };

  static TestPattern input(const Spec& spec, int rank);
  static TestPattern reduction(const Spec& spec);
  // A pattern that differs from this one in every element.
  TestPattern inverted() const;

  // Writes the elements from position `first` on.
  void generate(uint64_t first, std::span<std::byte> out) const;

 private:
  static constexpr int kColumnBits = 10;

  TestPattern(proto::Dtype dtype, const std::function<uint64_t(size_t column)>& bits_of);
  template <class Word>
  void generate_as(uint64_t first, std::span<std::byte> out) const;

  size_t element_size_;
  std::array<uint64_t, size_t{1} << kColumnBits> columns_{};  // each element's bits
};

// How often the inputs can be reduced in place, each result feeding the next, before they reach Inf or zero.
int safe_repeats(const TestPattern::Spec& spec);

}  // namespace allsum::cli
