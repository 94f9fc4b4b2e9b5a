#include "tests/sim/arithmetic.hpp"

#include "common/reduce/reduce.hpp"

namespace allsum::sim {

Arithmetic arithmetic;

decltype(reduce::fold) real_fold asm("__real_" FOLD_SYMBOL);
decltype(reduce::fold) unreliable_fold asm("__wrap_" FOLD_SYMBOL);

void unreliable_fold(proto::Dtype dtype, proto::Op op, std::span<const std::byte* const> inputs,
                     std::byte* out, size_t count) {
  real_fold(dtype, op, inputs, out, count);
  if (!arithmetic.drifts) return;
  const std::byte drift{++arithmetic.drift};
  for (size_t i = 0; i < count; ++i) out[i * size_of(dtype)] ^= drift;
}

}  // namespace allsum::sim
