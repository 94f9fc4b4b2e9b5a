#include "client/cli/bench/pattern.hpp"

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>
#include <cstring>
#include <limits>

namespace allsum::cli {
namespace {

using proto::Dtype;
using proto::Op;
using proto::Wire;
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

  double last_place(double value) const {
    return std::ldexp(1, std::max(std::ilogb(value), least_exponent()) - fraction_bits);
  }
  double round(double value) const {
    const double unit = last_place(value);
    return std::nearbyint(value / unit) * unit;
  }
  double round_up(double value) const {
    const double unit = last_place(value);
    return std::ceil(value / unit) * unit;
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
// non-zero term that no partial sum needs more digits than the type has.
double exact_input(const Spec& spec, int rank, size_t column) {
  const uint64_t bits = random_bits(spec, rank, column);
  const size_t position = (static_cast<size_t>(rank) + column) % static_cast<size_t>(spec.world_size);
  const double sign = bits & 1 ? -1 : 1;
  if (spec.op == Op::kProd) return position < 6 ? std::ldexp(sign, static_cast<int>(bits / 2 % 3) - 1) : sign;
  const uint64_t room = uint64_t{2} << format_of(spec.dtype).fraction_bits;
  const uint64_t terms = std::min(std::bit_ceil(static_cast<uint64_t>(spec.world_size)), room);
  const uint64_t steps = room / terms;
  return position < terms ? sign * static_cast<double>(bits / 2 % steps + 1) / static_cast<double>(steps) : 0;
}

// An input that uses every digit, so that a sum in the wrong order gives other bits. The magnitudes keep
// results within fp8's range at any world size: terms are at most 1, and at most six factors of a product are
// not 1 or -1.
double real_input(const Spec& spec, int rank, size_t column) {
  // Groups differ in size, so that a scale that is taken from the wrong elements gives other bits.
  const double size = spec.wire == Wire::kInt8 ? 1.0 / (1 << column / TestPattern::kGroup % 4) : 1;
  if (!spec.nodes.empty()) return size * exact_input(spec, rank, column);
  const uint64_t bits = random_bits(spec, rank, column);
  double magnitude = std::ldexp(1 + std::ldexp(static_cast<double>(bits >> 12), -52), bits & 2 ? -1 : -2);
  if (spec.op == Op::kProd) {
    const bool counts = (static_cast<size_t>(rank) + column) % static_cast<size_t>(spec.world_size) < 6;
    magnitude = counts ? 2 * magnitude : 1;
  }
  return format_of(spec.dtype).round(size * (bits & 1 ? -magnitude : magnitude));
}

// Factors are odd, or a product would soon wrap to zero.
uint64_t integer_input(const Spec& spec, int rank, size_t column) {
  return random_bits(spec, rank, column) | (spec.op == Op::kProd ? 1 : 0);
}

template <class Accumulator>
uint64_t fold_reals(const Spec& spec, size_t column) {
  const FloatFormat format = format_of(spec.dtype);
  Accumulator result = 0;
  for (int rank = 0; rank < spec.world_size; ++rank) {
    const auto value = static_cast<Accumulator>(real_input(spec, rank, column));
    if (rank == 0) {
      result = value;
    } else if (spec.op == Op::kMax || spec.op == Op::kMin) {
      result = spec.op == Op::kMax ? std::max(result, value) : std::min(result, value);
    } else {
      result = spec.op == Op::kProd ? result * value : result + value;
    }
  }
  if (spec.op == Op::kAvg) result /= static_cast<Accumulator>(spec.world_size);
  return format.bits(format.round(result));
}

using Group = std::array<float, TestPattern::kGroup>;

// Leaves what arrives of `values`.
void cross_wire(Wire wire, Group& values) {
  if (wire != Wire::kInt8) {
    const FloatFormat half = format_of(wire == Wire::kFp16 ? Dtype::kFloat16 : Dtype::kBfloat16);
    for (float& value : values) value = static_cast<float>(half.round(value));
    return;
  }
  float step = std::numeric_limits<float>::min();
  for (const float value : values) step = std::max(step, std::abs(value) / 127);
  const auto scale = static_cast<float>(format_of(Dtype::kBfloat16).round_up(step));
  for (float& value : values) value = static_cast<float>(std::lrint(value * (1 / scale))) * scale;
}

// The results on a narrow wire of the columns `start ^ i`, for each i below `count`. Zeros fill the group.
std::array<uint64_t, TestPattern::kGroup> fold_group(const Spec& spec, size_t start, size_t count) {
  const bool averages = spec.op == Op::kAvg;
  const size_t senders = spec.nodes.empty() ? static_cast<size_t>(spec.world_size) : spec.nodes.size();
  Group sums{};
  for (size_t sender = 0; sender < senders; ++sender) {
    const auto lone_rank = static_cast<int>(sender);
    const auto ranks = spec.nodes.empty() ? std::span(&lone_rank, 1) : std::span(spec.nodes[sender]);
    Group sent{};
    for (size_t i = 0; i < count; ++i) {
      for (const int rank : ranks) sent[i] += static_cast<float>(real_input(spec, rank, start ^ i));
      if (averages) sent[i] /= static_cast<float>(ranks.size());
    }
    cross_wire(spec.wire, sent);
    for (size_t i = 0; i < count; ++i) sums[i] += sent[i];
  }
  for (float& sum : sums) sum /= averages ? static_cast<float>(senders) : 1;
  cross_wire(spec.wire, sums);

  const FloatFormat format = format_of(spec.dtype);
  std::array<uint64_t, TestPattern::kGroup> bits{};
  for (size_t i = 0; i < count; ++i) bits[i] = format.bits(format.round(sums[i]));
  return bits;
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

TestPattern TestPattern::input(const Spec& spec, int rank) {
  TestPattern pattern(spec);
  for (size_t column = 0; column < pattern.columns_.size(); ++column) {
    pattern.columns_[column] = is_integer(spec.dtype)
                                   ? integer_input(spec, rank, column)
                                   : format_of(spec.dtype).bits(real_input(spec, rank, column));
  }
  return pattern;
}

TestPattern TestPattern::reduction(const Spec& spec) {
  TestPattern pattern(spec);
  pattern.is_reduction_ = true;
  auto& columns = pattern.columns_;
  if (spec.wire == Wire::kExact) {
    const auto fold_floats = spec.dtype == Dtype::kFloat64 ? fold_reals<double> : fold_reals<float>;
    const auto fold = is_integer(spec.dtype) ? fold_integers : fold_floats;
    for (size_t column = 0; column < columns.size(); ++column) columns[column] = fold(spec, column);
  } else {
    for (size_t start = 0; start < columns.size(); start += kGroup)
      std::ranges::copy(fold_group(spec, start, kGroup), &columns[start]);
  }
  return pattern;
}

size_t TestPattern::column_at(uint64_t position) const {
  const uint64_t in_group = spec_.wire == Wire::kInt8 ? position % kGroup : 0;
  return (scramble(position - in_group) >> (64 - kColumnBits)) ^ in_group;
}

template <class Word>
void TestPattern::generate_as(uint64_t first, std::span<std::byte> out) const {
  const auto put = [out](size_t index, uint64_t bits) {
    const auto word = static_cast<Word>(bits);
    std::memcpy(out.data() + index * sizeof word, &word, sizeof word);
  };
  const size_t count = out.size() / sizeof(Word);
  // A short group may lack the element that sets the whole one's scale, so its results are not in the table.
  const size_t rest = is_reduction_ && spec_.wire == Wire::kInt8 ? count % kGroup : 0;
  const size_t whole = count - rest;
  for (size_t i = 0; i < whole; ++i) put(i, columns_[column_at(first + i)]);
  if (rest == 0) return;
  const auto last = fold_group(spec_, column_at(first + whole), rest);
  for (size_t i = 0; i < rest; ++i) put(whole + i, last[i]);
}

void TestPattern::generate(uint64_t first, std::span<std::byte> out) const {
  const size_t element_size = proto::size_of(spec_.dtype);
  if (element_size == 1) generate_as<uint8_t>(first, out);
  if (element_size == 2) generate_as<uint16_t>(first, out);
  if (element_size == 4) generate_as<uint32_t>(first, out);
  if (element_size == 8) generate_as<uint64_t>(first, out);
}

int safe_repeats(const Spec& spec) {
  if (spec.world_size == 1 || (spec.op != Op::kSum && spec.op != Op::kProd)) return INT_MAX;
  if (spec.op == Op::kProd || is_integer(spec.dtype)) return 1;
  // The other wires have fp32's range.
  const int doublings = -format_of(spec.wire == Wire::kFp16 ? Dtype::kFloat16 : spec.dtype).least_exponent();
  return std::max(1, static_cast<int>(doublings / std::log2(spec.world_size)));
}

}  // namespace allsum::cli
