// The vector kernels, written once and compiled for each instruction set by the file of that name.
//
// The linker keeps one copy of each inline function, and a copy compiled for AVX would crash an older
// processor. So every template here takes `Isa` or a batch, which are types private to the including file,
// the loops inline all that they call, and nothing here uses the standard library's functions on ordinary
// types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "common/reduce/kernels.hpp"
#include "common/reduce/vector_formats.hpp"

// With a sanitizer's checks in every inlined copy, each file would take minutes to compile.
#ifdef ALLSUM_SANITIZED
#define ALLSUM_INLINE_CALLEES
#else
#define ALLSUM_INLINE_CALLEES [[gnu::flatten]]
#endif

namespace allsum::reduce::vector {

struct Add {
  template <class Batch>
  static Batch apply(Batch a, Batch b) {
    return a + b;
  }
};

struct Multiply {
  template <class Batch>
  static Batch apply(Batch a, Batch b) {
    return a * b;
  }
};

struct Min {
  template <class Batch>
  static Batch apply(Batch a, Batch b) {
    if constexpr (std::is_integral_v<typename Batch::value_type>) {
      return xsimd::min(a, b);
    } else {
      // x86 returns the second operand for NaN or two zeros. Joining both orders keeps NaN and -0.
      return xsimd::min(a, b) | xsimd::min(b, a);
    }
  }
};

struct Max {
  template <class Batch>
  static Batch apply(Batch a, Batch b) {
    using Value = typename Batch::value_type;
    if constexpr (std::is_integral_v<Value>) {
      return xsimd::max(a, b);
    } else {
      const Batch sign(-Value{0});
      return Min::apply(a ^ sign, b ^ sign) ^ sign;
    }
  }
};

// A block is this many vectors, whose accumulators stay in registers while a group of inputs is folded into
// them.
inline constexpr size_t kBlockVectors = 8;
// Prefetchers follow only so many streams, so more inputs are taken a group at a time. Between groups the
// accumulators wait, unrounded, in a tile small enough for the first-level cache.
inline constexpr size_t kGroupInputs = 8;
inline constexpr size_t kTileBytes = 16384;
// Without asking ahead, the narrow types' loops keep too few reads in flight. Much further ahead is slower
// again.
inline constexpr size_t kPrefetchBytes = 256;
inline constexpr size_t kCacheLineBytes = 64;

// One group's visit to the whole blocks between two byte offsets.
struct Sweep {
  const std::byte* const* inputs;
  size_t input_count;
  size_t begin;
  size_t end;
  std::byte* tile;
  bool is_first;
  std::byte* out;  // null but for the last group
  size_t divisor;  // 1 but for a floating-point average
};

template <class Isa, class Format, class Operator>
ALLSUM_INLINE_CALLEES void run(const Sweep sweep) {
  using Batch = typename Format::Batch;
  using Value = typename Batch::value_type;
  using Tile = Plain<Isa, Value>;
  constexpr size_t kBlockBytes = kBlockVectors * Format::kBytes;

  std::byte* tile = sweep.tile;
  for (size_t at = sweep.begin; at < sweep.end; at += kBlockBytes) {
    const size_t ahead = at + kPrefetchBytes < sweep.end ? at + kPrefetchBytes : at;
    const auto prefetch = [ahead](const std::byte* array) {
#pragma GCC unroll 8
      for (size_t line = 0; line < kBlockBytes; line += kCacheLineBytes)
        __builtin_prefetch(array + ahead + line);
    };
    Batch block[kBlockVectors];
    const auto each = [&block](auto step) {
#pragma GCC unroll 8
      for (size_t v = 0; v < kBlockVectors; ++v) step(block[v], v * Format::kBytes, v * Tile::kBytes);
    };

    if (sweep.is_first) {
      prefetch(sweep.inputs[0]);
      each([&](Batch& value, size_t offset, size_t) { value = Format::load(sweep.inputs[0] + at + offset); });
    } else {
      each([&](Batch& value, size_t, size_t slot) { value = Tile::load(tile + slot); });
    }
    for (size_t rank = sweep.is_first ? 1 : 0; rank < sweep.input_count; ++rank) {
      prefetch(sweep.inputs[rank]);
      const std::byte* input = sweep.inputs[rank] + at;
      each([&](Batch& value, size_t offset, size_t) {
        value = Operator::apply(value, Format::load(input + offset));
      });
    }
    if (sweep.out == nullptr) {
      each([&](Batch& value, size_t, size_t slot) { Tile::store(tile + slot, value); });
    } else {
      prefetch(sweep.out);
      if constexpr (std::is_floating_point_v<Value> && std::is_same_v<Operator, Add>) {
        // xsimd 8.1's own division on NEON multiplies by an estimate of the reciprocal.
        const Batch divisor(static_cast<Value>(sweep.divisor));
        if (sweep.divisor != 1) each([&](Batch& value, size_t, size_t) { value.data /= divisor.data; });
      }
      each([&](Batch& value, size_t offset, size_t) { Format::store(sweep.out + at + offset, value); });
    }
    tile += kBlockVectors * Tile::kBytes;
  }
}

template <class Isa>
class KernelsFor {
 public:
  static consteval Kernels named(const char* name) { return {name, fold, narrow, widen}; }

 private:
  using Dtype = proto::Dtype;
  using Op = proto::Op;
  using Floats = Plain<Isa, float>;

  struct FoldLoop {
    void (*run)(Sweep);
    size_t element_bytes;
    size_t block_bytes;
  };

  // Signed integers add and multiply as unsigned ones, which wrap.
  template <class Format, class Wrapping = Format>
  static FoldLoop loop_for(Op op) {
    FoldLoop loop = {run<Isa, Wrapping, Add>, Format::kBytes / Format::Batch::size,
                     kBlockVectors * Format::kBytes};
    if (op == Op::kProd) loop.run = run<Isa, Wrapping, Multiply>;
    if (op == Op::kMax) loop.run = run<Isa, Format, Max>;
    if (op == Op::kMin) loop.run = run<Isa, Format, Min>;
    return loop;
  }

  static FoldLoop loop_for(Dtype dtype, Op op) {
    switch (dtype) {
      case Dtype::kInt8:
        return loop_for<Plain<Isa, int8_t>, Plain<Isa, uint8_t>>(op);
      case Dtype::kUint8:
        return loop_for<Plain<Isa, uint8_t>>(op);
      case Dtype::kInt32:
        return loop_for<Plain<Isa, int32_t>, Plain<Isa, uint32_t>>(op);
      case Dtype::kUint32:
        return loop_for<Plain<Isa, uint32_t>>(op);
      case Dtype::kInt64:
        return loop_for<Plain<Isa, int64_t>, Plain<Isa, uint64_t>>(op);
      case Dtype::kUint64:
        return loop_for<Plain<Isa, uint64_t>>(op);
      case Dtype::kFloat16:
        return loop_for<Narrow<Isa, Fp16>>(op);
      case Dtype::kFloat32:
        return loop_for<Floats>(op);
      case Dtype::kFloat64:
        return loop_for<Plain<Isa, double>>(op);
      case Dtype::kBfloat16:
        return loop_for<Narrow<Isa, Bf16>>(op);
      case Dtype::kFloat8E4M3:
        return loop_for<Narrow<Isa, E4M3>>(op);
      case Dtype::kFloat8E5M2:
        return loop_for<Narrow<Isa, E5M2>>(op);
    }
    __builtin_unreachable();
  }

  static void fold(Dtype dtype, Op op, const std::byte* const* inputs, size_t input_count, std::byte* out,
                   size_t count) {
    const FoldLoop loop = loop_for(dtype, op);
    const size_t bytes = count * loop.element_bytes;
    if (bytes < loop.block_bytes) return kScalar.fold(dtype, op, inputs, input_count, out, count);

    alignas(64) std::byte tile[kTileBytes];
    const size_t divisor = op == Op::kAvg ? input_count : 1;
    const auto fold_between = [&](size_t begin, size_t end) {
      for (size_t first = 0; first < input_count; first += kGroupInputs) {
        const bool is_last = input_count - first <= kGroupInputs;
        loop.run({inputs + first, is_last ? input_count - first : kGroupInputs, begin, end, tile, first == 0,
                  is_last ? out : nullptr, divisor});
      }
    };

    const size_t whole = bytes - bytes % loop.block_bytes;
    const size_t step = kTileBytes / (kBlockVectors * Floats::kBytes) * loop.block_bytes;
    for (size_t at = 0; at < whole; at += step) fold_between(at, whole - at < step ? whole : at + step);
    // The output overlaps no input, so the last block may go over elements that are already done.
    if (whole < bytes) fold_between(bytes - loop.block_bytes, bytes);
    if (op == Op::kAvg) divide_integers(dtype, out, count, input_count);
  }

  // Takes at least one vector's worth.
  template <class From, class To>
  ALLSUM_INLINE_CALLEES static void convert(const std::byte* in, std::byte* out, size_t count) {
    constexpr size_t kPerVector = Floats::Batch::size;
    const auto convert_at = [&](size_t index) {
      To::store(out + index * (To::kBytes / kPerVector),
                From::load(in + index * (From::kBytes / kPerVector)));
    };
    for (size_t index = 0; index + kPerVector < count; index += kPerVector) convert_at(index);
    convert_at(count - kPerVector);
  }

  static void narrow(Dtype half, const std::byte* in, std::byte* out, size_t count) {
    if (count < Floats::Batch::size) return kScalar.narrow(half, in, out, count);
    if (half == Dtype::kFloat16) return convert<Floats, Narrow<Isa, Fp16>>(in, out, count);
    convert<Floats, Narrow<Isa, Bf16>>(in, out, count);
  }

  static void widen(Dtype half, const std::byte* in, std::byte* out, size_t count) {
    if (count < Floats::Batch::size) return kScalar.widen(half, in, out, count);
    if (half == Dtype::kFloat16) return convert<Narrow<Isa, Fp16>, Floats>(in, out, count);
    convert<Narrow<Isa, Bf16>, Floats>(in, out, count);
  }
};

}  // namespace allsum::reduce::vector
