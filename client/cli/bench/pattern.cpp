#include "client/cli/bench/pattern.hpp"

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>
#include <cstring>

namespace allsum::cli {
namespace {

using proto::Dtype;
using proto::Op;
using Spec = TestPattern::Spec;

constexpr bool is_integer(Dtype dtype) { return dtype <= Dtype::kUint64; }

constexpr uint64_t scramble(uint64_t x) {
  x *= 0x9e3779b97f4a7c15;
  return (x ^ (x >> 32)) * 0xd6e8feb86659fd93;
}

uint64_t random_bits(const Spec& spec, int rank, size_t column) {
  const uint64_t bits = scramble(scramble(scramble(spec.seed + 1) + static_cast<uint64_t>(rank)) + column);
  return bits ^ (bits >> 32);
}

// A binary floating-point format, for finite values within its range.
struct FloatFormat {
  int exponent_bits;
  int fraction_bits;

  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }

  double round(double value) const {
    const int last_place = std::max(std::ilogb(value), least_exponent()) - fraction_bits;
    return std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  }

  uint64_t bits(double value) const {
    const int exponent = std::max(std::ilogb(value), least_exponent());
    // A normal number's leading one carries into the exponent field.
    const auto digits = static_cast<uint64_t>(std::ldexp(std::abs(value), fraction_bits - exponent));
    const uint64_t sign = std::signbit(value) ? uint64_t{1} << (exponent_bits + fraction_bits) : 0;
    return sign + (static_cast<uint64_t>(exponent - least_exponent()) << fraction_bits) + digits;
  }
};

FloatFormat format_of(Dtype dtype) {
  if (dtype == Dtype::kFloat8E4M3) return {4, 3};
  if (dtype == Dtype::kFloat8E5M2) return {5, 2};
  if (dtype == Dtype::kFloat16) return {5, 10};
  if (dtype == Dtype::kBfloat16) return {8, 7};
  if (dtype == Dtype::kFloat32) return {8, 23};
  return {11, 52};
}

// An input whose sums are exact in any order. Terms are multiples of one step, and so few ranks have a
// non-zero term that no partial sum needs more digits than the wire's type has.
double exact_input(const Spec& spec, int rank, size_t column) {
  const uint64_t bits = random_bits(spec, rank, column);
  const size_t position = (static_cast<size_t>(rank) + column) % static_cast<size_t>(spec.world_size);
  const double sign = bits & 1 ? -1 : 1;
  if (spec.op == Op::kProd) return position < 6 ? std::ldexp(sign, static_cast<int>(bits / 2 % 3) - 1) : sign;
  const uint64_t room = uint64_t{2} << format_of(spec.wire).fraction_bits;
  const uint64_t terms = std::min(std::bit_ceil(static_cast<uint64_t>(spec.world_size)), room);
  const uint64_t steps = room / terms;
  return position < terms ? sign * static_cast<double>(bits / 2 % steps + 1) / static_cast<double>(steps) : 0;
}

// An input that uses every digit, so that a sum in the wrong order gives other bits. The magnitudes keep
// results within fp8's range at any world size: terms are at most 1, and at most six factors of a product are
// not 1 or -1.
double real_input(const Spec& spec, int rank, size_t column) {
  if (spec.any_order) return exact_input(spec, rank, column);
  const uint64_t bits = random_bits(spec, rank, column);
  double magnitude = std::ldexp(1 + std::ldexp(static_cast<double>(bits >> 12), -52), bits & 2 ? -1 : -2);
  if (spec.op == Op::kProd) {
    const bool counts = (static_cast<size_t>(rank) + column) % static_cast<size_t>(spec.world_size) < 6;
    magnitude = counts ? 2 * magnitude : 1;
  }
  return format_of(spec.dtype).round(bits & 1 ? -magnitude : magnitude);
}

// Factors are odd, or a product would soon wrap to zero.
uint64_t integer_input(const Spec& spec, int rank, size_t column) {
  return random_bits(spec, rank, column) | (spec.op == Op::kProd ? 1 : 0);
}

template <class Accumulator>
uint64_t fold_reals(const Spec& spec, size_t column) {
  const FloatFormat wire = format_of(spec.wire);
  Accumulator result = 0;
  for (int rank = 0; rank < spec.world_size; ++rank) {
    const auto value = static_cast<Accumulator>(wire.round(real_input(spec, rank, column)));
    if (rank == 0) {
      result = value;
    } else if (spec.op == Op::kMax || spec.op == Op::kMin) {
      result = spec.op == Op::kMax ? std::max(result, value) : std::min(result, value);
    } else {
      result = spec.op == Op::kProd ? result * value : result + value;
    }
  }
  if (spec.op == Op::kAvg) result /= static_cast<Accumulator>(spec.world_size);
  return format_of(spec.dtype).bits(wire.round(result));
}

uint64_t fold_integers(const Spec& spec, size_t column) {
  const bool is_signed =
      spec.dtype == Dtype::kInt8 || spec.dtype == Dtype::kInt32 || spec.dtype == Dtype::kInt64;
  const size_t unused_bits = 64 - 8 * proto::size_of(spec.dtype);
  const auto value_of = [=](uint64_t bits) -> __int128_t {  // which holds any value of any of the types
    if (is_signed) return static_cast<int64_t>(bits << unused_bits) >> unused_bits;
    return bits << unused_bits >> unused_bits;
  };
  uint64_t result = integer_input(spec, 0, column);
  for (int rank = 1; rank < spec.world_size; ++rank) {
    const uint64_t bits = integer_input(spec, rank, column);
    if (spec.op == Op::kMax || spec.op == Op::kMin) {
      if ((value_of(bits) > value_of(result)) == (spec.op == Op::kMax)) result = bits;
    } else {
      result = spec.op == Op::kProd ? result * bits : result + bits;
    }
  }
  if (spec.op != Op::kAvg) return result;
  return static_cast<uint64_t>(value_of(result) / spec.world_size);
}

}  // namespace

TestPattern::TestPattern(Dtype dtype, const std::function<uint64_t(size_t)>& bits_of)
    : element_size_(proto::size_of(dtype)) {
  for (size_t column = 0; column < columns_.size(); ++column) columns_[column] = bits_of(column);
}

TestPattern TestPattern::input(const Spec& spec, int rank) {
  const auto bits_of = [&](size_t column) {
    if (is_integer(spec.dtype)) return integer_input(spec, rank, column);
    return format_of(spec.dtype).bits(real_input(spec, rank, column));
  };
  return {spec.dtype, bits_of};
}

TestPattern TestPattern::reduction(const Spec& spec) {
  const auto fold_floats = spec.dtype == Dtype::kFloat64 ? fold_reals<double> : fold_reals<float>;
  return {spec.dtype, std::bind_front(is_integer(spec.dtype) ? fold_integers : fold_floats, spec)};
}

TestPattern TestPattern::inverted() const {
  TestPattern pattern = *this;
  for (uint64_t& bits : pattern.columns_) bits = ~bits;
  return pattern;
}

template <class Word>
void TestPattern::generate_as(uint64_t first, std::span<std::byte> out) const {
  for (size_t i = 0; i < out.size() / sizeof(Word); ++i) {
    const auto word = static_cast<Word>(columns_[scramble(first + i) >> (64 - kColumnBits)]);
    std::memcpy(out.data() + i * sizeof word, &word, sizeof word);
  }
}

void TestPattern::generate(uint64_t first, std::span<std::byte> out) const {
  if (element_size_ == 1) generate_as<uint8_t>(first, out);
  if (element_size_ == 2) generate_as<uint16_t>(first, out);
  if (element_size_ == 4) generate_as<uint32_t>(first, out);
  if (element_size_ == 8) generate_as<uint64_t>(first, out);
}

int safe_repeats(const Spec& spec) {
  if (spec.world_size == 1 || (spec.op != Op::kSum && spec.op != Op::kProd)) return INT_MAX;
  if (spec.op == Op::kProd || is_integer(spec.dtype)) return 1;
  const int doublings = -format_of(spec.wire).least_exponent();
  return std::max(1, static_cast<int>(doublings / std::log2(spec.world_size)));
}

}  // namespace allsum::cli
