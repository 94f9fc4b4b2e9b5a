// The vector kernels, written once and compiled for each instruction set by the file of that name.
//
// The linker keeps one copy of each inline function, and a copy compiled for AVX would crash an older
// processor. So every template here takes `Isa` or a batch, which are types private to the including file,
// the loops inline all that they call, and nothing here uses the standard library's functions on ordinary
// types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <type_traits>

#include "common/reduce/kernels.hpp"
#include "common/reduce/vector_formats.hpp"
#include "common/reduce/vector_int8.hpp"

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

// Vectors in a block. Their accumulators stay in registers while a group of inputs is folded into them.
inline constexpr size_t kBlockVectors = 8;
// Hardware prefetchers follow only a few streams, so more inputs than this are folded a group at a time.
// Between groups the accumulators are kept, unrounded, in a tile.
inline constexpr size_t kGroupInputs = 8;
// Without software prefetch, the narrow types' loops keep too few reads in flight. Much further is slower.
inline constexpr size_t kPrefetchBytes = 256;
inline constexpr size_t kCacheLineBytes = 64;

// One pass of a group of inputs over the whole blocks between two byte offsets.
struct Sweep {
  const std::byte* const* inputs;
  size_t input_count;
  size_t begin;
  size_t end;
  std::byte* tile;
  bool is_first;
  std::byte* out;  // null except for the last group
  size_t divisor;  // 1 except for a floating-point average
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
        const Batch divisor(static_cast<Value>(sweep.divisor));
        if (sweep.divisor != 1) each([&](Batch& value, size_t, size_t) { value = quotient(value, divisor); });
      }
      each([&](Batch& value, size_t offset, size_t) { Format::store(sweep.out + at + offset, value); });
    }
    tile += kBlockVectors * Tile::kBytes;
  }
}

// A value is NaN or Inf when its exponent is all ones. Adding 1 to such an exponent carries into the sign
// bit, so a mask, an add and an or test a whole vector of any type. The masks repeat to fill 64 bits.
struct ExponentMasks {
  consteval ExponentMasks(unsigned width, unsigned exponent_bits) : element_bytes(width / 8) {
    for (unsigned end = width; end <= 64; end += width) {
      sign |= uint64_t{1} << (end - 1);
      lowest_bit |= uint64_t{1} << (end - 1 - exponent_bits);
    }
  }

  size_t element_bytes;
  uint64_t sign = 0;
  uint64_t lowest_bit = 0;
};

// In Dtype's order, from kFloat16. e4m3 has no Inf, and its NaN has all seven bits below the sign set.
inline constexpr ExponentMasks kExponentMasks[] = {{16, 5}, {32, 8}, {64, 11}, {16, 8}, {8, 7}, {8, 5}};

template <class Isa>
class KernelsFor {
 public:
  static consteval Kernels named(const char* name) {
    using Int8 = Int8Kernels<Isa>;
    return {name, fold, narrow, widen, has_non_finite, Int8::quantize, Int8::dequantize, Int8::sum};
  }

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

  template <class T, class Wrapping = T>
  static constexpr auto kPlain = loop_for<Plain<Isa, T>, Plain<Isa, Wrapping>>;
  template <class Layout>
  static constexpr auto kNarrow = loop_for<Narrow<Isa, Layout>>;
  static constexpr FoldLoop (*kLoopsByDtype[])(Op) = {kPlain<int8_t, uint8_t>,
                                                      kPlain<uint8_t>,
                                                      kPlain<int32_t, uint32_t>,
                                                      kPlain<uint32_t>,
                                                      kPlain<int64_t, uint64_t>,
                                                      kPlain<uint64_t>,
                                                      kNarrow<Fp16>,
                                                      kPlain<float>,
                                                      kPlain<double>,
                                                      kNarrow<Bf16>,
                                                      kNarrow<E4M3>,
                                                      kNarrow<E5M2>};
  static_assert(std::size(kLoopsByDtype) == proto::kDtypeNames.size());

  static void fold(Dtype dtype, Op op, const std::byte* const* inputs, size_t input_count, std::byte* out,
                   size_t count, size_t divisor) {
    const FoldLoop loop = kLoopsByDtype[static_cast<size_t>(dtype)](op);
    const size_t bytes = count * loop.element_bytes;
    if (bytes < loop.block_bytes) return kScalar.fold(dtype, op, inputs, input_count, out, count, divisor);

    alignas(64) std::byte tile[kTileBytes];
    const auto fold_between = [&](size_t begin, size_t end) {
      for (size_t first = 0; first < input_count; first += kGroupInputs) {
        const bool is_last = input_count - first <= kGroupInputs;
        loop.run({inputs + first, is_last ? input_count - first : kGroupInputs, begin, end, tile, first == 0,
                  is_last ? out : nullptr, op == Op::kAvg ? divisor : 1});
      }
    };

    const size_t whole = bytes - bytes % loop.block_bytes;
    const size_t step = kTileBytes / (kBlockVectors * Floats::kBytes) * loop.block_bytes;
    for (size_t at = 0; at < whole; at += step) fold_between(at, whole - at < step ? whole : at + step);
    // The output overlaps no input, so the last block may go over elements that are already done.
    if (whole < bytes) fold_between(bytes - loop.block_bytes, bytes);
    if (op == Op::kAvg) divide_integers(dtype, out, count, divisor);
  }

  // `count` must be at least one vector.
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

  ALLSUM_INLINE_CALLEES static bool has_non_finite(Dtype dtype, const std::byte* values, size_t count) {
    using Words = Plain<Isa, uint64_t>;
    using Batch = typename Words::Batch;
    if (dtype < Dtype::kFloat16) return false;
    const ExponentMasks masks =
        kExponentMasks[static_cast<size_t>(dtype) - static_cast<size_t>(Dtype::kFloat16)];
    const size_t bytes = count * masks.element_bytes;
    if (bytes < Words::kBytes) return kScalar.has_non_finite(dtype, values, count);

    const Batch exponent(masks.sign - masks.lowest_bit);
    const Batch lowest_bit(masks.lowest_bit);
    const auto carries_at = [&](size_t at) { return (Words::load(values + at) & exponent) + lowest_bit; };
    Batch carries = carries_at(bytes - Words::kBytes);
    for (size_t at = 0; at + Words::kBytes < bytes; at += Words::kBytes) carries |= carries_at(at);
    uint64_t words[Batch::size];
    Words::store(reinterpret_cast<std::byte*>(words), carries);
    uint64_t all = 0;
    for (const uint64_t word : words) all |= word;
    return (all & masks.sign) != 0;
  }
};

}  // namespace allsum::reduce::vector
