// The arithmetic. No pointer here needs any alignment.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "proto/types.hpp"

namespace allsum::reduce {

// Writes the fold of one or more inputs, in their order, to `out`, which overlaps none of them.
// docs/api.md defines the result; it is the same on every instruction set.
void fold(proto::Dtype dtype, proto::Op op, std::span<const std::byte* const> inputs, std::byte* out,
          size_t count);

// Between fp32 and `half`, which is fp16 or bf16. Narrowing rounds to nearest even.
void narrow(proto::Dtype half, const std::byte* in, std::byte* out, size_t count);
void widen(proto::Dtype half, const std::byte* in, std::byte* out, size_t count);

// The instruction set that those use in this process. The first call chooses it and checks it.
std::string_view instruction_set();

}  // namespace allsum::reduce
