#include "common/reduce/reduce.hpp"

#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/reduce/wire_codec.hpp"
#include "tests/reduce/comparisons.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/reference.hpp"

namespace allsum::test {
namespace {

using proto::Dtype;
using proto::Op;
using reduce::Candidate;
using reduce::Kernels;
using reduce::kScalar;
using reference::Bytes;

// Checks a result worked out by hand against the reference and every instruction set. Values are bits.
void check_fold(Dtype dtype, Op op, const std::vector<uint64_t>& values, uint64_t result) {
  constexpr size_t kCount = 600;
  const size_t size = proto::size_of(dtype);
  const auto repeat = [size](uint64_t bits) {
    Bytes array(kCount * size);
    for (size_t at = 0; at < array.size(); at += size) std::memcpy(&array[at], &bits, size);
    return array;
  };
  std::vector<Bytes> inputs(values.size());
  std::vector<const std::byte*> pointers(values.size());
  for (size_t rank = 0; rank < values.size(); ++rank)
    pointers[rank] = (inputs[rank] = repeat(values[rank])).data();

  CAPTURE(name_of(op), values);
  CHECK(reference::difference(dtype, reference::fold(dtype, op, inputs), repeat(result)).empty());
  for (const Candidate& candidate : reduce::candidates()) {
    Bytes out(kCount * size);
    candidate.kernels->fold(dtype, op, pointers.data(), pointers.size(), out.data(), kCount, pointers.size());
    const std::string difference = reference::difference(dtype, out, repeat(result));
    CAPTURE(candidate.kernels->name, difference);
    CHECK(difference.empty());
  }
}

TEST_CASE("every instruction set of this machine matches the reference") {
  const std::string failures = compare_with_reference(reduce::candidates());
  INFO(failures);
  CHECK(failures.empty());
}

TEST_CASE("narrow types accumulate in fp32 and round once") {
  constexpr uint64_t k60000 = 0x7b53, kMinus60000 = 0xfb53;
  check_fold(Dtype::kFloat16, Op::kSum, {k60000, k60000, kMinus60000, kMinus60000}, 0);
  check_fold(Dtype::kFloat16, Op::kSum, {k60000, k60000}, 0x7c00);
  check_fold(Dtype::kFloat16, Op::kAvg, std::vector(20, k60000), k60000);
  check_fold(Dtype::kFloat16, Op::kSum, {0x6800, 0x3c00}, 0x6800);          // 2048 + 1 ties to even
  check_fold(Dtype::kFloat16, Op::kSum, {0x6800, 0x3c00, 0x3c00}, 0x6801);  // 2048 + 1 + 1
  check_fold(Dtype::kBfloat16, Op::kSum, std::vector<uint64_t>(300, 0x3f80), 0x4396);  // 300 ones
}

TEST_CASE("inputs are folded in rank order") {
  constexpr uint64_t kBig = 0x4b800000, kMinusBig = 0xcb800000, kOne = 0x3f800000;  // 2^24 absorbs a one
  check_fold(Dtype::kFloat32, Op::kSum, {kBig, kOne, kMinusBig}, 0);
  check_fold(Dtype::kFloat32, Op::kSum, {kBig, kMinusBig, kOne}, kOne);
}

TEST_CASE("e4m3 overflows to NaN and e5m2 to Inf") {
  check_fold(Dtype::kFloat8E4M3, Op::kSum, {0x7e, 0x58}, 0x7e);  // 448 + 16 ties to even
  check_fold(Dtype::kFloat8E4M3, Op::kSum, {0x7e, 0x59}, 0x7f);  // 448 + 18
  check_fold(Dtype::kFloat8E5M2, Op::kSum, {0x7b, 0x6b}, 0x7b);  // 57344 + 3584
  check_fold(Dtype::kFloat8E5M2, Op::kSum, {0xfb, 0xec}, 0xfc);  // -57344 - 4096
}

TEST_CASE("zeros, subnormals and NaN come through") {
  constexpr uint64_t kMinusZero = 0x80000000, kInf = 0x7f800000, kNan = 0x7fc00000;
  check_fold(Dtype::kFloat32, Op::kSum, {kMinusZero, kMinusZero}, kMinusZero);
  check_fold(Dtype::kFloat32, Op::kSum, {1, 2}, 3);
  check_fold(Dtype::kFloat32, Op::kMin, {0, kMinusZero, 0}, kMinusZero);
  check_fold(Dtype::kFloat32, Op::kMax, {kMinusZero, 0, kMinusZero}, 0);
  check_fold(Dtype::kFloat32, Op::kMin, {0, kNan, 0}, kNan);
  check_fold(Dtype::kFloat32, Op::kMax, {kInf, kNan, kInf}, kNan);
}

TEST_CASE("an integer average is the wrapped sum divided toward zero") {
  check_fold(Dtype::kInt32, Op::kAvg, {0xfffffffc, 0xfffffffd}, 0xfffffffd);  // -7 / 2
  check_fold(Dtype::kUint8, Op::kAvg, {200, 200}, 72);
  // As 8-bit divisors, 200 would be -56 and 256 would be 0.
  check_fold(Dtype::kInt8, Op::kAvg, std::vector<uint64_t>(200, 3), 0);
  check_fold(Dtype::kUint8, Op::kAvg, std::vector<uint64_t>(200, 1), 1);
  check_fold(Dtype::kUint8, Op::kAvg, std::vector<uint64_t>(256, 1), 0);
}

TEST_CASE("a payload shows whether its values had Inf or NaN, on every wire") {
  using proto::Wire;
  const proto::WireFormat format{GENERATE(Wire::kExact, Wire::kFp16, Wire::kBf16, Wire::kInt8),
                                 Dtype::kFloat32};
  for (const float odd_one : {-60'000.0F, -std::numeric_limits<float>::infinity(), std::nanf("")}) {
    for (const size_t place : {0, 40, 69}) {
      std::vector<float> values(70, -1);  // their codes look like NaN where a scale would be
      values[place] = odd_one;
      values[33] = 127;
      Bytes payload(format.bytes_for(values.size()));
      reduce::encode(format, std::as_bytes(std::span(values)).data(), payload.data(), values.size());
      CAPTURE(name_of(format.wire), odd_one, place);
      CHECK(reduce::has_non_finite(format, payload.data(), payload.size()) == !std::isfinite(odd_one));
    }
  }
}

TEST_CASE("the comparison tells zeros apart but not NaNs") {
  const auto differ = [](Dtype dtype, uint8_t a, uint8_t b) {
    return !reference::difference(dtype, Bytes{std::byte{a}}, Bytes{std::byte{b}}).empty();
  };
  CHECK(differ(Dtype::kFloat8E5M2, 0x00, 0x80));
  CHECK(differ(Dtype::kFloat8E5M2, 0x7c, 0x7d));
  CHECK_FALSE(differ(Dtype::kFloat8E5M2, 0x7d, 0xff));
  CHECK(differ(Dtype::kUint8, 0x7d, 0xff));
}

TEST_CASE("the public functions use the best instruction set") {
  CHECK(reduce::instruction_set() == reduce::candidates().front().kernels->name);
  Kernels through_api = reduce::chosen();
  through_api.fold = [](Dtype dtype, Op op, const std::byte* const* inputs, size_t input_count,
                        std::byte* out, size_t count,
                        size_t /*divisor*/) { reduce::fold(dtype, op, {inputs, input_count}, out, count); };
  CHECK(reduce::passes_self_check(through_api));
}

TEST_CASE("kernels that are wrong in one type and operator are not chosen") {
  static Dtype wrong_dtype;
  static Op wrong_op;
  Kernels wrong = kScalar;
  wrong.fold = [](Dtype dtype, Op op, const std::byte* const* inputs, size_t input_count, std::byte* out,
                  size_t count, size_t divisor) {
    kScalar.fold(dtype, op, inputs, input_count, out, count, divisor);
    if (dtype == wrong_dtype && op == wrong_op) out[(count - 1) * proto::size_of(dtype)] ^= std::byte{1};
  };
  const Kernels right = kScalar;
  for (size_t dtype = 0; dtype < proto::kDtypeNames.size(); ++dtype) {
    for (size_t op = 0; op < proto::kOpNames.size(); ++op) {
      wrong_dtype = static_cast<Dtype>(dtype);
      wrong_op = static_cast<Op>(op);
      CAPTURE(dtype, op);
      CHECK(&reduce::choose(std::vector<Candidate>{{&wrong, true}, {&right, true}}) == &right);
    }
  }
}

TEST_CASE("the self-check notices a lost NaN and a wrong conversion") {
  Kernels wrong = kScalar;
  SECTION("NaN") {
    wrong.fold = [](Dtype dtype, Op op, const std::byte* const* inputs, size_t input_count, std::byte* out,
                    size_t count, size_t divisor) {
      kScalar.fold(dtype, op, inputs, input_count, out, count, divisor);
      if (dtype != Dtype::kFloat32 || op != Op::kMax) return;
      for (float& value : std::span(reinterpret_cast<float*>(out), count)) {
        if (std::isnan(value)) value = std::numeric_limits<float>::infinity();
      }
    };
  }
  SECTION("narrowing") {
    wrong.narrow = [](Dtype, const std::byte* in, std::byte* out, size_t count) {
      kScalar.narrow(Dtype::kFloat16, in, out, count);
    };
  }
  SECTION("quantizing") {
    wrong.quantize = [](Dtype, const std::byte* in, std::byte* out, size_t groups) {
      kScalar.quantize(Dtype::kFloat16, in, out, groups);
    };
  }
  SECTION("dequantizing") {
    wrong.dequantize = [](Dtype dtype, const std::byte* in, std::byte* out, size_t groups) {
      kScalar.dequantize(dtype, in, out, groups - 1);
    };
  }
  SECTION("the quantized average") {
    wrong.sum_quantized = [](const std::byte* const* inputs, size_t input_count, std::byte* out,
                             size_t groups,
                             size_t) { kScalar.sum_quantized(inputs, input_count, out, groups, 1); };
  }
  SECTION("the scan") {
    wrong.has_non_finite = [](Dtype, const std::byte*, size_t) { return false; };
  }
  SECTION("widening") {
    wrong.widen = [](Dtype half, const std::byte* in, std::byte* out, size_t count) {
      kScalar.widen(half, in, out, count - 1);
    };
  }
  CHECK_FALSE(reduce::passes_self_check(wrong));
}

TEST_CASE("the self-check neither depends on nor changes the caller's floating-point environment") {
  std::feclearexcept(FE_ALL_EXCEPT);
  std::fesetround(FE_UPWARD);
  const bool passed = reduce::passes_self_check(*reduce::candidates().front().kernels);
  const int rounding = std::fegetround();
  const int raised = std::fetestexcept(FE_ALL_EXCEPT);
  std::fesetenv(FE_DFL_ENV);
  CHECK(passed);
  CHECK(rounding == FE_UPWARD);
  CHECK(raised == 0);
}

}  // namespace
}  // namespace allsum::test
