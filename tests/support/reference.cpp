#include "tests/support/reference.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <sstream>

namespace allsum::reference {
namespace {

using proto::Dtype;
using proto::Op;
using proto::size_of;
using proto::Wire;

static_assert(std::endian::native == std::endian::little);

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

bool is_float(Dtype dtype) { return dtype >= Dtype::kFloat16; }
bool is_signed_integer(Dtype dtype) {
  return dtype == Dtype::kInt8 || dtype == Dtype::kInt32 || dtype == Dtype::kInt64;
}
uint64_t sign_bit(Dtype dtype) { return uint64_t{1} << (8 * size_of(dtype) - 1); }

// Byte by byte, since a call to memcpy for each element is several times slower under QEMU.
uint64_t get(Dtype dtype, std::span<const std::byte> array, size_t index) {
  const size_t size = size_of(dtype);
  uint64_t bits = 0;
  for (size_t i = 0; i < size; ++i) bits |= static_cast<uint64_t>(array[index * size + i]) << 8 * i;
  return bits;
}

void put(Dtype dtype, Bytes& array, size_t index, uint64_t bits) {
  const size_t size = size_of(dtype);
  for (size_t i = 0; i < size; ++i) array[index * size + i] = static_cast<std::byte>(bits >> 8 * i);
}

// A type of 8 or 16 bits as the list of its magnitudes. Rounding is a search for the nearest.
class MagnitudeTable {
 public:
  MagnitudeTable(int exponent_bits, int mantissa_bits, bool has_infinity)
      : sign_(size_t{1} << (exponent_bits + mantissa_bits)), beyond_(has_infinity ? kInfinity : kNan) {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const int per_exponent = 1 << mantissa_bits;
    const int finite = static_cast<int>(sign_) - (has_infinity ? per_exponent : 1);
    for (int code = 0; code <= finite; ++code) {
      const int exponent = code / per_exponent;
      const double fraction = static_cast<double>(code % per_exponent) / per_exponent;
      magnitudes_.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                          : std::ldexp(1 + fraction, exponent - bias));
    }
  }

  double value(uint64_t bits) const {
    const size_t code = bits % sign_;
    const double magnitude = code < top() ? magnitudes_[code] : code == top() ? beyond_ : kNan;
    return bits >= sign_ ? -magnitude : magnitude;
  }

  uint64_t nearest(double value) const {
    if (std::isnan(value)) return sign_ - 1;
    const double magnitude = std::fabs(value);
    size_t code =
        std::min<size_t>(std::ranges::lower_bound(magnitudes_, magnitude) - magnitudes_.begin(), top());
    if (code > 0) {
      const double middle = (magnitudes_[code - 1] + magnitudes_[code]) / 2;
      if (magnitude < middle || (magnitude == middle && code % 2 == 1)) --code;
    }
    return std::signbit(value) ? sign_ + code : code;
  }

 private:
  // The last entry is where the next finite value would be. What rounds to it has overflowed.
  size_t top() const { return magnitudes_.size() - 1; }

  size_t sign_;
  double beyond_;
  std::vector<double> magnitudes_;
};

const MagnitudeTable& magnitudes_of(Dtype dtype) {
  static const MagnitudeTable fp16(5, 10, true), bf16(8, 7, true), e4m3(4, 3, false), e5m2(5, 2, true);
  if (size_of(dtype) == 2) return dtype == Dtype::kFloat16 ? fp16 : bf16;
  return dtype == Dtype::kFloat8E4M3 ? e4m3 : e5m2;
}

double decode(Dtype dtype, uint64_t bits) {
  if (dtype == Dtype::kFloat64) return std::bit_cast<double>(bits);
  if (dtype == Dtype::kFloat32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  return magnitudes_of(dtype).value(bits);
}

uint64_t encode(Dtype dtype, double value) {
  if (dtype == Dtype::kFloat64) return std::bit_cast<uint64_t>(value);
  if (dtype == Dtype::kFloat32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  return magnitudes_of(dtype).nearest(value);
}

template <class Accumulator>
uint64_t fold_floats(Dtype dtype, Op op, std::span<const Bytes> inputs, size_t index) {
  auto result = static_cast<Accumulator>(decode(dtype, get(dtype, inputs[0], index)));
  for (const Bytes& input : inputs.subspan(1)) {
    const auto next = static_cast<Accumulator>(decode(dtype, get(dtype, input, index)));
    if (op == Op::kSum || op == Op::kAvg) {
      result += next;
    } else if (op == Op::kProd) {
      result *= next;
    } else if (std::isnan(result) || std::isnan(next)) {
      return encode(dtype, kNan);
    } else if (op == Op::kMax ? next > result || (next == result && !std::signbit(next))
                              : next < result || (next == result && std::signbit(next))) {
      result = next;
    }
  }
  if (op == Op::kAvg) result /= static_cast<Accumulator>(inputs.size());
  return encode(dtype, result);
}

uint64_t fold_integers(Dtype dtype, Op op, std::span<const Bytes> inputs, size_t index) {
  const uint64_t all_bits = 2 * sign_bit(dtype) - 1;
  const uint64_t sign = is_signed_integer(dtype) ? sign_bit(dtype) : 0;
  uint64_t result = get(dtype, inputs[0], index);
  for (const Bytes& input : inputs.subspan(1)) {
    const uint64_t next = get(dtype, input, index);
    if (op == Op::kSum || op == Op::kAvg) result += next;
    if (op == Op::kProd) result *= next;
    // With the sign bit flipped, signed values are in unsigned order.
    if (op == Op::kMax) result = std::max(result ^ sign, next ^ sign) ^ sign;
    if (op == Op::kMin) result = std::min(result ^ sign, next ^ sign) ^ sign;
  }
  if (op != Op::kAvg) return result;
  return (result & sign) != 0 ? -((-result & all_bits) / inputs.size()) : (result & all_bits) / inputs.size();
}

Bytes fold_exactly(Dtype dtype, Op op, std::span<const Bytes> inputs) {
  auto fold_one = fold_integers;
  if (is_float(dtype)) fold_one = dtype == Dtype::kFloat64 ? fold_floats<double> : fold_floats<float>;
  Bytes out(inputs[0].size());
  for (size_t index = 0; index < out.size() / size_of(dtype); ++index) {
    put(dtype, out, index, fold_one(dtype, op, inputs, index));
  }
  return out;
}

// One block of the int8 wire, in place.
void round_block(std::span<float> block) {
  if (!std::ranges::all_of(block, [](float value) { return std::isfinite(value); })) {
    for (float& value : block) value = std::isinf(value) ? value : static_cast<float>(kNan);
    return;
  }
  float step = std::numeric_limits<float>::min();
  for (const float value : block) step = std::max(step, std::fabs(value) / 127);
  const uint64_t nearest = encode(Dtype::kBfloat16, step);
  const bool is_below = decode(Dtype::kBfloat16, nearest) < step;
  const auto scale = static_cast<float>(decode(Dtype::kBfloat16, nearest + (is_below ? 1 : 0)));
  for (float& value : block) value = static_cast<float>(std::lrint(value * (1 / scale))) * scale;
}

// What is left of the values once they have crossed `wire`, as fp32.
Bytes round_to(Wire wire, Dtype dtype, std::span<const std::byte> values) {
  if (wire != Wire::kInt8) {
    const Dtype half = wire == Wire::kFp16 ? Dtype::kFloat16 : Dtype::kBfloat16;
    return convert(half, Dtype::kFloat32, convert(dtype, half, values));
  }
  std::vector<float> floats(values.size() / size_of(dtype));
  for (size_t index = 0; index < floats.size(); ++index)
    floats[index] = static_cast<float>(decode(dtype, get(dtype, values, index)));
  for (size_t first = 0; first < floats.size(); first += 32)
    round_block(std::span(floats).subspan(first, std::min<size_t>(32, floats.size() - first)));
  const auto bytes = std::as_bytes(std::span(floats));
  return {bytes.begin(), bytes.end()};
}

uint64_t mix(uint64_t key, uint64_t value) {
  uint64_t bits = key + (value + 1) * 0x9e3779b97f4a7c15;
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93;
  return bits ^ (bits >> 32);
}

uint64_t make_integer(Dtype dtype, uint64_t kind, uint64_t random) {
  const std::array<uint64_t, 5> edges = {0, 1, ~uint64_t{0}, sign_bit(dtype), sign_bit(dtype) - 1};
  switch (kind % 8) {
    case 0:
      return edges[random % edges.size()];
    case 1:
      return random % 7 - 3;
    case 2:
      return random >> 32;  // 64-bit values that tie in their upper halves
    case 3:
    case 4:
      return random | 1;  // long products of odd values do not wrap to zero
    default:
      return random;
  }
}

uint64_t make_float(Dtype dtype, uint64_t kind, uint64_t random) {
  const uint64_t sign = (random & 1) != 0 ? sign_bit(dtype) : 0;
  const uint64_t pick = random >> 8;
  const double unit = static_cast<double>(random >> 11) * 0x1p-53;
  const bool rarely = pick % 4 == 0;
  const uint64_t ordinary = sign | encode(dtype, 0.5 + 1.1 * unit);  // long products stay near 1
  switch (kind % 16) {
    case 0:
      return random;
    case 1:
      return sign;
    case 2:
      return sign | (pick % 8);  // the smallest subnormals
    case 3:
      return sign | (pick % (sign_bit(dtype) / 16));
    case 4:
      return sign | (encode(dtype, kInfinity) - 1 - pick % 3);  // the largest finite values
    case 5:
      return rarely ? sign | encode(dtype, kInfinity) : ordinary;
    case 6:
      return rarely ? sign | encode(dtype, kNan) : ordinary;
    case 7:
    case 8:
      return sign | encode(dtype, std::ldexp(unit, static_cast<int>(random / 2 % 32) - 24));
    default:
      return ordinary;
  }
}

}  // namespace

Bytes make_input(Dtype dtype, size_t rank, size_t count, uint64_t seed) {
  const auto make = is_float(dtype) ? make_float : make_integer;
  Bytes input(count * size_of(dtype));
  for (size_t index = 0; index < count; ++index) {
    const uint64_t kind = mix(mix(0, seed), index);
    put(dtype, input, index, make(dtype, kind, mix(kind, rank)));
  }
  return input;
}

std::vector<Bytes> make_inputs(Dtype dtype, size_t ranks, size_t count, uint64_t seed) {
  std::vector<Bytes> inputs(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) inputs[rank] = make_input(dtype, rank, count, seed);
  return inputs;
}

Bytes make_gradient(Dtype dtype, size_t rank, size_t count, uint64_t seed) {
  Bytes input(count * size_of(dtype));
  for (size_t index = 0; index < count; ++index) {
    const uint64_t stretch = mix(mix(1, seed), index / 75);
    const uint64_t random = mix(mix(mix(0, seed), index), rank);
    if (stretch % 8 == 0 || mix(stretch, rank) % 8 == 0) continue;
    double value =
        std::ldexp(static_cast<double>(random >> 11) * 0x1p-52 - 1, static_cast<int>(stretch / 8 % 24) - 16);
    if (random % 3000 == 0) value = random / 3000 % 3 == 0 ? kNan : std::copysign(kInfinity, value);
    put(dtype, input, index, encode(dtype, value));
  }
  return input;
}

std::vector<Bytes> make_gradients(Dtype dtype, size_t ranks, size_t count, uint64_t seed) {
  std::vector<Bytes> inputs(ranks);
  for (size_t rank = 0; rank < ranks; ++rank) inputs[rank] = make_gradient(dtype, rank, count, seed);
  return inputs;
}

Bytes fold(Dtype dtype, Op op, std::span<const Bytes> inputs, Wire wire) {
  if (wire == Wire::kExact) return fold_exactly(dtype, op, inputs);
  std::vector<Bytes> rounded;
  for (const Bytes& input : inputs) rounded.push_back(round_to(wire, dtype, input));
  const Bytes result = fold_exactly(Dtype::kFloat32, op, rounded);
  return convert(Dtype::kFloat32, dtype, round_to(wire, Dtype::kFloat32, result));
}

Bytes fold_by_hosts(Dtype dtype, Op op, std::span<const Bytes> inputs, std::span<const std::string> hosts,
                    Wire wire) {
  std::vector<std::string> names;
  std::vector<std::vector<Bytes>> groups;
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    const auto place = static_cast<size_t>(std::ranges::find(names, hosts[rank]) - names.begin());
    if (place == names.size()) names.push_back(hosts[rank]);
    groups.resize(names.size());
    groups[place].push_back(inputs[rank]);
  }
  if (groups.size() == 1) return fold(dtype, op, inputs);
  if (groups.empty() || groups.size() == inputs.size()) return fold(dtype, op, inputs, wire);

  // Adding -0.0 changes nothing.
  Bytes nothing(inputs[0].size());
  for (size_t end = size_of(dtype); is_float(dtype) && end <= nothing.size(); end += size_of(dtype))
    nothing[end - 1] = std::byte{0x80};
  const auto sum_over_all_ranks = [&](std::vector<Bytes> parts) {
    parts.resize(inputs.size(), nothing);
    return fold(dtype, Op::kAvg, parts);
  };
  const bool is_narrow_average =
      op == Op::kAvg && is_float(dtype) && (size_of(dtype) <= 2 || wire != Wire::kExact);
  const bool are_equal =
      std::ranges::all_of(groups, [&](const auto& group) { return group.size() == groups[0].size(); });
  std::vector<Bytes> partial;
  for (const std::vector<Bytes>& group : groups) {
    if (is_narrow_average && !are_equal) {
      partial.push_back(sum_over_all_ranks(group));
    } else {
      partial.push_back(fold(dtype, op == Op::kAvg && !is_narrow_average ? Op::kSum : op, group));
    }
  }
  if (op == Op::kAvg && !is_narrow_average) return sum_over_all_ranks(partial);
  return fold(dtype, is_narrow_average && !are_equal ? Op::kSum : op, partial, wire);
}

Bytes convert(Dtype from, Dtype to, std::span<const std::byte> in) {
  const size_t count = in.size() / size_of(from);
  Bytes out(count * size_of(to));
  for (size_t index = 0; index < count; ++index)
    put(to, out, index, encode(to, decode(from, get(from, in, index))));
  return out;
}

std::string difference(Dtype dtype, std::span<const std::byte> actual, std::span<const std::byte> expected) {
  if (actual.size() == expected.size() &&
      (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0))
    return {};
  std::ostringstream text;
  if (actual.size() != expected.size()) {
    text << actual.size() << " bytes, expected " << expected.size();
    return text.str();
  }
  for (size_t index = 0; index < actual.size() / size_of(dtype); ++index) {
    const uint64_t got = get(dtype, actual, index);
    const uint64_t wanted = get(dtype, expected, index);
    if (got == wanted) continue;
    if (is_float(dtype) && std::isnan(decode(dtype, got)) && std::isnan(decode(dtype, wanted))) continue;
    text << proto::name_of(dtype) << " element " << index << " is 0x" << std::hex << got << ", expected 0x"
         << wanted;
    break;
  }
  return text.str();
}

}  // namespace allsum::reference
