// One set of kernels for each instruction set, and the choice between them.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "proto/types.hpp"

namespace allsum::reduce {

// What reduce.hpp and wire_codec.hpp are made of. Only built-in types cross this boundary, so that a file
// compiled for a wide instruction set has no inline function in common with the rest of the program.
struct Kernels {
  const char* name;
  void (*fold)(proto::Dtype dtype, proto::Op op, const std::byte* const* inputs, size_t input_count,
               std::byte* out, size_t count, size_t divisor);  // the divisor is for kAvg
  // Between fp32 and `half` (fp16 or bf16). Narrowing rounds to nearest even.
  void (*narrow)(proto::Dtype half, const std::byte* in, std::byte* out, size_t count);
  void (*widen)(proto::Dtype half, const std::byte* in, std::byte* out, size_t count);
  bool (*has_non_finite)(proto::Dtype dtype, const std::byte* values, size_t count);
  // The int8 wire, in whole groups. `dtype` is fp32, bf16 or fp16.
  void (*quantize)(proto::Dtype dtype, const std::byte* in, std::byte* out, size_t groups);
  void (*dequantize)(proto::Dtype dtype, const std::byte* in, std::byte* out, size_t groups);
  void (*sum_quantized)(const std::byte* const* inputs, size_t input_count, std::byte* out, size_t groups,
                        size_t divisor);
};

// Those for another architecture than the build's are not defined.
extern const Kernels kScalar, kSse2, kAvx2, kAvx512, kNeon;

// Turns integer sums into averages in place, for every instruction set: none has an integer division.
void divide_integers(proto::Dtype dtype, std::byte* sums, size_t count, size_t divisor);

struct Candidate {
  const Kernels* kernels;
  bool needs_self_check;
};

// What this processor and its operating system can run, best first. The last is kScalar.
std::vector<Candidate> candidates();

// The first that needs no self-check or passes it.
const Kernels& choose(std::span<const Candidate> best_first);

// The choice for this process.
const Kernels& chosen();

// Runs every type, operator and conversion on a small sample and compares the bits with kScalar's.
bool passes_self_check(const Kernels& kernels);

}  // namespace allsum::reduce
