#pragma once

#include "tests/sim/scenario.hpp"
#include "tests/support/reference.hpp"

namespace allsum::sim {

// No call's parts may end past this element.
inline constexpr size_t kTableElements = 4096;

// One rank's memory for one call.
class Buffers {
 public:
  Buffers(const CallSpec& step, size_t rank, size_t world_size);

  const std::byte* in() const { return step_.in_place ? memory_.data() + in_offset_ : input_.data(); }
  std::byte* out() { return memory_.data() + out_offset_; }

  // Compares all of it with the reference, and throws Violation. The bytes that drift have no reference, so
  // it returns a digest of them, which must be the same on every rank.
  uint64_t check(bool drifts) const;
  // As a user may, once the call has returned.
  void scribble();
  bool is_untouched() const;

 private:
  size_t bytes_of(proto::Kind has_a_part_per_rank) const;

  CallSpec step_;
  size_t rank_;
  size_t world_size_;
  reference::Bytes input_;
  reference::Bytes memory_;  // the output; in place, also the input
  size_t in_offset_ = 0;
  size_t out_offset_ = 0;
};

}  // namespace allsum::sim
