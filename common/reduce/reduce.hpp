// The arithmetic. No pointer here needs any alignment. Results assume the default floating-point environment,
// which the threads of net::start_thread have.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "proto/types.hpp"

namespace allsum::reduce {

// Writes the fold of one or more inputs, in their order, to `out`, which overlaps none of them.
// docs/api.md defines the result; it is the same on every instruction set. Takes about 17 KiB of stack.
void fold(proto::Dtype dtype, proto::Op op, std::span<const std::byte* const> inputs, std::byte* out,
          size_t count);

// The same with kAvg, but the sum is divided by `divisor` and not by the number of inputs.
void divide_sum(proto::Dtype dtype, std::span<const std::byte* const> inputs, size_t divisor, std::byte* out,
                size_t count);

// The instruction set that these functions use in this process. The first call chooses it and checks it.
std::string_view instruction_set();

}  // namespace allsum::reduce
