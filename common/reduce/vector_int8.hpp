// The int8 wire's vector kernels, under the rules of vector_kernels.hpp. They mirror those of scalar.cpp.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "common/reduce/int8_scale.hpp"
#include "common/reduce/vector_formats.hpp"
#include "proto/wire.hpp"

namespace allsum::reduce::vector {

template <class Isa>
class Int8Kernels {
 public:
  static void quantize(proto::Dtype dtype, const std::byte* in, std::byte* out, size_t groups) {
    if (dtype == proto::Dtype::kFloat16) return quantize_as<Narrow<Isa, Fp16>>(in, out, groups);
    if (dtype == proto::Dtype::kBfloat16) return quantize_as<Narrow<Isa, Bf16>>(in, out, groups);
    quantize_as<Floats>(in, out, groups);
  }

  static void dequantize(proto::Dtype dtype, const std::byte* in, std::byte* out, size_t groups) {
    if (dtype == proto::Dtype::kFloat16) return dequantize_as<Narrow<Isa, Fp16>>(in, out, groups);
    if (dtype == proto::Dtype::kBfloat16) return dequantize_as<Narrow<Isa, Bf16>>(in, out, groups);
    dequantize_as<Floats>(in, out, groups);
  }

  // The sums stay in the L1 cache while one input after another is added, so the number of inputs is no
  // matter to the prefetchers.
  static void sum(const std::byte* const* inputs, size_t input_count, std::byte* out, size_t groups,
                  size_t divisor) {
    constexpr size_t kTileGroups = kTileBytes / (kVectors * Floats::kBytes);
    alignas(64) std::byte tile[kTileBytes];
    for (size_t first = 0; first < groups; first += kTileGroups) {
      const size_t count = groups - first < kTileGroups ? groups - first : kTileGroups;
      const size_t at = first * proto::kInt8GroupBytes;
      dequantize_as<Floats>(inputs[0] + at, tile, count);
      for (size_t rank = 1; rank < input_count; ++rank) dequantize_as<Sums>(inputs[rank] + at, tile, count);
      if (divisor != 1) divide(tile, count, static_cast<float>(divisor));
      quantize_as<Floats>(tile, out + at, count);
    }
  }

 private:
  using Floats = Plain<Isa, float>;
  using Batch = typename Floats::Batch;
  using Bits = xsimd::batch<int32_t, typename Isa::Arch>;
  static constexpr size_t kVectors = proto::kInt8GroupElements / Batch::size;  // in a group

  // Floats to which a store adds.
  struct Sums {
    static constexpr size_t kBytes = Floats::kBytes;
    static void store(std::byte* at, Batch values) { Floats::store(at, Floats::load(at) + values); }
  };

  template <class Step>
  static void each_vector(Step step) {
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) step(v);
  }

  static Bits magnitudes(Batch values) { return std::bit_cast<Bits>(values) & Bits(kFp32Magnitude); }

  // The code is in the lowest byte: the addition rounds to a whole number, in two's complement.
  static Bits codes_of(Batch steps) { return std::bit_cast<Bits>(steps + Batch(0x1.8p23F)) & Bits(0xff); }

  template <class Format>
  ALLSUM_INLINE_CALLEES static void quantize_as(const std::byte* in, std::byte* out, size_t groups) {
    for (; groups > 0; --groups, in += kVectors * Format::kBytes, out += proto::kInt8GroupBytes) {
      Batch values[kVectors];
      Bits largest(0);
      each_vector([&](size_t v) {
        values[v] = Format::load(in + v * Format::kBytes);
        largest = xsimd::max(largest, magnitudes(values[v]));
      });
      const int32_t top = Isa::largest(largest);
      const int32_t scale = int8_scale<Isa>(top);
      const auto stored = static_cast<Bf16::Stored>(scale >> Bf16::kDroppedBits);
      std::memcpy(out, &stored, sizeof stored);

      const Batch inverse(scale == 0 || top >= kFp32Infinity ? 1 : 1 / __builtin_bit_cast(float, scale));
      if (top >= kFp32Infinity) [[unlikely]] {
        each_vector([&](size_t v) {
          const Bits sign = std::bit_cast<Bits>(values[v]) >> 31 | Bits(1);
          values[v] =
              xsimd::to_float(xsimd::select(magnitudes(values[v]) == Bits(kFp32Infinity), sign, Bits(0)));
        });
      }
      each_vector([&](size_t v) {
        Isa::store_codes(out + proto::kInt8ScaleBytes + v * Batch::size, codes_of(values[v] * inverse),
                         uint8_t{});
      });
    }
  }

  template <class Format>
  ALLSUM_INLINE_CALLEES static void dequantize_as(const std::byte* in, std::byte* out, size_t groups) {
    for (; groups > 0; --groups, in += proto::kInt8GroupBytes, out += kVectors * Format::kBytes) {
      Bf16::Stored stored = 0;
      std::memcpy(&stored, in, sizeof stored);
      const Batch scale(__builtin_bit_cast(float, uint32_t{stored} << Bf16::kDroppedBits));
      each_vector([&](size_t v) {
        const Bits codes = Isa::load_codes(in + proto::kInt8ScaleBytes + v * Batch::size, int8_t{});
        Format::store(out + v * Format::kBytes, xsimd::to_float(codes) * scale);
      });
    }
  }

  ALLSUM_INLINE_CALLEES static void divide(std::byte* sums, size_t groups, float divisor) {
    for (size_t at = 0; at < groups * kVectors * Floats::kBytes; at += Floats::kBytes)
      Floats::store(sums + at, quotient(Floats::load(sums + at), Batch(divisor)));
  }
};

}  // namespace allsum::reduce::vector
