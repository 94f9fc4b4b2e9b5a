// The scalar kernels: for other processors, for very short inputs, and as the self-check's reference.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

#include "common/reduce/int8_scale.hpp"
#include "common/reduce/kernels.hpp"
#include "common/reduce/minifloat.hpp"

namespace allsum::reduce {
namespace {

using proto::Dtype;
using proto::kInt8GroupBytes;
using proto::kInt8GroupElements;
using proto::Op;

template <class T>
struct Plain {
  using Value = T;

  static T load(const std::byte* array, size_t index) {
    T value;
    std::memcpy(&value, array + index * sizeof(T), sizeof(T));
    return value;
  }
  static void store(std::byte* array, size_t index, T value) {
    std::memcpy(array + index * sizeof(T), &value, sizeof(T));
  }
};

template <class Layout>
struct Narrow {
  using Value = float;
  using Stored = typename Layout::Stored;

  static float load(const std::byte* array, size_t index) {
    const int32_t code = Plain<Stored>::load(array, index);
    const int32_t magnitude = code & Layout::kMagnitude;
    int32_t bits = (magnitude << Layout::kDroppedBits) + Layout::kRebias;
    if (magnitude >= Layout::kOverflow) bits |= kFp32Infinity;
    const float value =
        bits >= Layout::kSmallestNormal
            ? std::bit_cast<float>(bits)
            : std::bit_cast<float>(Layout::kSubnormalRounder + magnitude) - subnormal_rounder();
    return std::copysign(value, static_cast<float>(-(code & Layout::kSign)));
  }

  static void store(std::byte* array, size_t index, float value) {
    const int32_t sign = std::signbit(value) ? Layout::kSign : 0;
    Plain<Stored>::store(array, index, static_cast<Stored>(sign | encode(std::fabs(value))));
  }

 private:
  static float subnormal_rounder() { return std::bit_cast<float>(Layout::kSubnormalRounder); }

  static int32_t encode(float magnitude) {
    const auto bits = std::bit_cast<int32_t>(magnitude);
    if (bits > kFp32Infinity) return Layout::kNan;
    if (bits < Layout::kSmallestNormal) {
      return std::bit_cast<int32_t>(magnitude + subnormal_rounder()) - Layout::kSubnormalRounder;
    }
    const int32_t odd = (bits >> Layout::kDroppedBits) & 1;
    const int32_t code = (bits - Layout::kRebias + Layout::kBelowHalf + odd) >> Layout::kDroppedBits;
    return std::min(code, Layout::kOverflow);
  }
};

template <std::integral T>
T combine(Op op, T a, T b) {
  if (op == Op::kMax) return std::max(a, b);
  if (op == Op::kMin) return std::min(a, b);
  // Unsigned arithmetic wraps, and has the same low bits as signed.
  if (op == Op::kProd) return static_cast<T>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
  return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

template <std::floating_point T>
T combine(Op op, T a, T b) {
  if (op == Op::kProd) return a * b;
  if (op == Op::kSum || op == Op::kAvg || std::isunordered(a, b)) return a + b;
  const bool a_is_lower = a == b ? std::signbit(a) : a < b;
  return a_is_lower == (op == Op::kMin) ? a : b;
}

template <class Format>
void fold_as(Op op, const std::byte* const* inputs, size_t input_count, std::byte* out, size_t count,
             size_t divisor) {
  using Value = typename Format::Value;
  for (size_t index = 0; index < count; ++index) {
    Value value = Format::load(inputs[0], index);
    for (size_t rank = 1; rank < input_count; ++rank)
      value = combine(op, value, Format::load(inputs[rank], index));
    if constexpr (std::is_floating_point_v<Value>) {
      if (op == Op::kAvg) value /= static_cast<Value>(divisor);
    }
    Format::store(out, index, value);
  }
}

template <class Format>
bool has_non_finite_as(const std::byte* values, size_t count) {
  for (size_t index = 0; index < count; ++index) {
    if (!std::isfinite(Format::load(values, index))) return true;
  }
  return false;
}

template <class... Format>
struct FunctionTables {
  static_assert(sizeof...(Format) == proto::kDtypeNames.size());
  static constexpr std::array kFold = {fold_as<Format>...};
  static constexpr std::array kHasNonFinite = {has_non_finite_as<Format>...};
};
using ByDtype = FunctionTables<Plain<int8_t>, Plain<uint8_t>, Plain<int32_t>, Plain<uint32_t>, Plain<int64_t>,
                               Plain<uint64_t>, Narrow<Fp16>, Plain<float>, Plain<double>, Narrow<Bf16>,
                               Narrow<E4M3>, Narrow<E5M2>>;

void fold(Dtype dtype, Op op, const std::byte* const* inputs, size_t input_count, std::byte* out,
          size_t count, size_t divisor) {
  ByDtype::kFold[static_cast<size_t>(dtype)](op, inputs, input_count, out, count, divisor);
  if (op == Op::kAvg) divide_integers(dtype, out, count, divisor);
}

bool has_non_finite(Dtype dtype, const std::byte* values, size_t count) {
  return ByDtype::kHasNonFinite[static_cast<size_t>(dtype)](values, count);
}

template <class From, class To>
void convert(const std::byte* in, std::byte* out, size_t count) {
  for (size_t index = 0; index < count; ++index) To::store(out, index, From::load(in, index));
}

void narrow(Dtype half, const std::byte* in, std::byte* out, size_t count) {
  if (half == Dtype::kFloat16) return convert<Plain<float>, Narrow<Fp16>>(in, out, count);
  convert<Plain<float>, Narrow<Bf16>>(in, out, count);
}

void widen(Dtype half, const std::byte* in, std::byte* out, size_t count) {
  if (half == Dtype::kFloat16) return convert<Narrow<Fp16>, Plain<float>>(in, out, count);
  convert<Narrow<Bf16>, Plain<float>>(in, out, count);
}

using Group = std::array<float, kInt8GroupElements>;

// In a group with Inf or NaN the scale is Inf. Codes of 1 and -1 then give back Inf, and 0 gives NaN.
void quantize_group(const Group& values, std::byte* out) {
  int32_t largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::bit_cast<int32_t>(value) & kFp32Magnitude);
  const auto scale = std::bit_cast<float>(int8_scale<Plain<float>>(largest));
  Narrow<Bf16>::store(out, 0, scale);
  for (size_t index = 0; index < values.size(); ++index) {
    float code = 0;
    if (std::isinf(values[index])) code = std::copysign(1.0F, values[index]);
    if (std::isnormal(scale)) code = std::nearbyint(values[index] * (1 / scale));
    Plain<int8_t>::store(out + proto::kInt8ScaleBytes, index, static_cast<int8_t>(code));
  }
}

Group dequantize_group(const std::byte* in) {
  const float scale = Narrow<Bf16>::load(in, 0);
  Group values;
  for (size_t index = 0; index < values.size(); ++index)
    values[index] = static_cast<float>(Plain<int8_t>::load(in + proto::kInt8ScaleBytes, index)) * scale;
  return values;
}

void quantize(Dtype dtype, const std::byte* in, std::byte* out, size_t groups) {
  for (; groups > 0; --groups, in += kInt8GroupElements * size_of(dtype), out += kInt8GroupBytes) {
    Group values;
    auto* floats = reinterpret_cast<std::byte*>(values.data());
    if (dtype == Dtype::kFloat32) {
      std::memcpy(floats, in, sizeof values);
    } else {
      widen(dtype, in, floats, values.size());
    }
    quantize_group(values, out);
  }
}

void dequantize(Dtype dtype, const std::byte* in, std::byte* out, size_t groups) {
  for (; groups > 0; --groups, in += kInt8GroupBytes, out += kInt8GroupElements * size_of(dtype)) {
    const Group values = dequantize_group(in);
    const auto* floats = reinterpret_cast<const std::byte*>(values.data());
    if (dtype == Dtype::kFloat32) {
      std::memcpy(out, floats, sizeof values);
    } else {
      narrow(dtype, floats, out, values.size());
    }
  }
}

void sum_quantized(const std::byte* const* inputs, size_t input_count, std::byte* out, size_t groups,
                   size_t divisor) {
  for (size_t at = 0; at < groups * kInt8GroupBytes; at += kInt8GroupBytes) {
    Group sums = dequantize_group(inputs[0] + at);
    for (size_t rank = 1; rank < input_count; ++rank)
      std::ranges::transform(sums, dequantize_group(inputs[rank] + at), sums.begin(), std::plus());
    for (float& sum : sums) sum /= static_cast<float>(divisor);
    quantize_group(sums, out + at);
  }
}

template <class T>
void divide(std::byte* sums, size_t count, size_t divisor) {
  // The divisor need not fit in T.
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  for (size_t index = 0; index < count; ++index) {
    Plain<T>::store(sums, index, static_cast<T>(Plain<T>::load(sums, index) / static_cast<Wide>(divisor)));
  }
}

// Dividing each possible byte once is cheaper than dividing each element of a chunk.
template <class T>
void divide_bytes(std::byte* sums, size_t count, size_t divisor) {
  std::array<std::byte, 256> quotients;
  if (count <= quotients.size()) return divide<T>(sums, count, divisor);
  for (size_t sum = 0; sum < quotients.size(); ++sum) quotients[sum] = static_cast<std::byte>(sum);
  divide<T>(quotients.data(), quotients.size(), divisor);
  for (std::byte& sum : std::span(sums, count)) sum = quotients[static_cast<size_t>(sum)];
}

}  // namespace

void divide_integers(Dtype dtype, std::byte* sums, size_t count, size_t divisor) {
  constexpr std::array kByDtype = {divide_bytes<int8_t>, divide_bytes<uint8_t>, divide<int32_t>,
                                   divide<uint32_t>,     divide<int64_t>,       divide<uint64_t>};
  if (dtype < Dtype::kFloat16) kByDtype[static_cast<size_t>(dtype)](sums, count, divisor);
}

constinit const Kernels kScalar = {"scalar",       fold,     narrow,     widen,
                                   has_non_finite, quantize, dequantize, sum_quantized};

}  // namespace allsum::reduce
