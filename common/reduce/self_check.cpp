#include <algorithm>
#include <array>
#include <cfenv>
#include <cstdint>
#include <cstring>
#include <random>

#include "common/reduce/kernels.hpp"
#include "common/reduce/minifloat.hpp"

namespace allsum::reduce {
namespace {

using proto::Dtype;
using proto::Op;

// One of the widest blocks and part of a second, from more inputs than one group holds.
constexpr size_t kSampleBytes = 600;
constexpr size_t kManyInputs = 11;

// The first call may come from a thread that flushes subnormals or traps on NaN.
class DefaultFloatingPoint {
 public:
  DefaultFloatingPoint() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatingPoint(const DefaultFloatingPoint&) = delete;
  DefaultFloatingPoint& operator=(const DefaultFloatingPoint&) = delete;
  ~DefaultFloatingPoint() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

bool is_nan(Dtype dtype, const std::byte* element) {
  const size_t size = proto::size_of(dtype);
  uint64_t magnitude = 0;
  std::memcpy(&magnitude, element, size);
  magnitude &= (uint64_t{1} << (8 * size - 1)) - 1;
  switch (dtype) {
    case Dtype::kFloat16:
      return magnitude > Fp16::kOverflow;
    case Dtype::kFloat32:
      return magnitude > kFp32Infinity;
    case Dtype::kFloat64:
      return magnitude > 0x7ff0000000000000;
    case Dtype::kBfloat16:
      return magnitude > Bf16::kOverflow;
    case Dtype::kFloat8E4M3:
      return magnitude == E4M3::kNan;
    case Dtype::kFloat8E5M2:
      return magnitude > E5M2::kOverflow;
    default:
      return false;
  }
}

// Whether `write` gives the same `count` elements with these kernels as with the scalar ones.
template <class Write>
bool agrees(const Kernels& kernels, Dtype dtype, size_t count, Write write) {
  std::array<std::byte, kSampleBytes> actual{};
  std::array<std::byte, kSampleBytes> expected{};
  write(kernels, actual.data());
  write(kScalar, expected.data());
  const size_t size = proto::size_of(dtype);
  for (size_t at = 0; at < count * size; at += size) {
    if (std::memcmp(&actual[at], &expected[at], size) == 0) continue;
    if (!is_nan(dtype, &actual[at]) || !is_nan(dtype, &expected[at])) return false;
  }
  return true;
}

bool folds_agree(const Kernels& kernels, std::span<const std::byte* const> inputs) {
  for (size_t type = 0; type < proto::kDtypeNames.size(); ++type) {
    const auto dtype = static_cast<Dtype>(type);
    const size_t count = kSampleBytes / proto::size_of(dtype);
    for (size_t op = 0; op < proto::kOpNames.size(); ++op) {
      const auto fold = [&](const Kernels& with, std::byte* out) {
        with.fold(dtype, static_cast<Op>(op), inputs.data(), inputs.size(), out, count);
      };
      if (!agrees(kernels, dtype, count, fold)) return false;
    }
  }
  return true;
}

bool conversions_agree(const Kernels& kernels, const std::byte* input) {
  constexpr size_t kCount = kSampleBytes / sizeof(float);
  return std::ranges::all_of(std::array{Dtype::kFloat16, Dtype::kBfloat16}, [&](Dtype half) {
    const auto narrow = [&](const Kernels& with, std::byte* out) { with.narrow(half, input, out, kCount); };
    const auto widen = [&](const Kernels& with, std::byte* out) { with.widen(half, input, out, kCount); };
    return agrees(kernels, half, kCount, narrow) && agrees(kernels, Dtype::kFloat32, kCount, widen);
  });
}

// Inputs made byte by byte serve every type.
bool agrees_on_sample(const Kernels& kernels, size_t input_count, uint32_t (*make_byte)(uint32_t random)) {
  std::minstd_rand random;
  std::vector<std::byte> sample(input_count * kSampleBytes);
  for (std::byte& byte : sample) byte = static_cast<std::byte>(make_byte(random() >> 8));
  std::vector<const std::byte*> inputs(input_count);
  for (size_t rank = 0; rank < input_count; ++rank) inputs[rank] = &sample[rank * kSampleBytes];
  return folds_agree(kernels, inputs) && conversions_agree(kernels, inputs[0]);
}

uint32_t any_byte(uint32_t random) { return random; }

// These spell zeros, subnormals, Inf, NaN and the integers' limits.
uint32_t edge_byte(uint32_t random) {
  constexpr std::array<uint8_t, 8> kEdges = {0x00, 0x00, 0x00, 0x80, 0x80, 0x7c, 0x7f, 0xff};
  return kEdges[random % kEdges.size()];
}

// These spell magnitudes near 1, which a long fold does not drown in Inf and NaN.
uint32_t moderate_byte(uint32_t random) { return (random & 0x87) | 0x38; }

}  // namespace

bool passes_self_check(const Kernels& kernels) {
  const DefaultFloatingPoint environment;
  return agrees_on_sample(kernels, 2, any_byte) && agrees_on_sample(kernels, 2, edge_byte) &&
         agrees_on_sample(kernels, kManyInputs, moderate_byte);
}

}  // namespace allsum::reduce
