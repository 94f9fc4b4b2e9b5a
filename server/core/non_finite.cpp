#include "server/core/non_finite.hpp"

#include <array>
#include <cstdint>
#include <cstring>

namespace allsum::server {
namespace {

// A value is not finite when a run of bits just below its sign is all ones. Adding 1 at the run's low end
// then carries into the sign's place, so one mask, one add and one or test a whole vector of any format.
struct Pattern {
  uint64_t run = 0;
  uint64_t low = 0;
  uint64_t sign = 0;
};

constexpr Pattern repeated(unsigned width, unsigned run_length) {
  Pattern pattern;
  for (unsigned end = width; end <= 64; end += width) {
    pattern.sign |= uint64_t{1} << (end - 1);
    pattern.low |= uint64_t{1} << (end - 1 - run_length);
  }
  pattern.run = pattern.sign - pattern.low;
  return pattern;
}

Pattern pattern_of(proto::Dtype dtype) {
  constexpr std::array kPatterns = {
      repeated(16, 5), repeated(32, 8), repeated(64, 11),
      repeated(16, 8), repeated(8, 7),  // e4m3 has no Inf, and its NaN is all ones
      repeated(8, 5)};
  return kPatterns[static_cast<size_t>(dtype) - static_cast<size_t>(proto::Dtype::kFloat16)];
}

template <class Words>
[[gnu::always_inline]] inline bool scan(const Pattern pattern, std::span<const std::byte> values) {
  Words seen{};
  const size_t whole = values.size() - values.size() % sizeof seen;
  for (size_t at = 0; at < whole; at += sizeof seen) {
    Words words;
    std::memcpy(&words, values.data() + at, sizeof words);
    seen |= (words & pattern.run) + pattern.low;
  }
  if (whole < values.size()) {
    Words rest{};
    std::memcpy(&rest, values.data() + whole, values.size() - whole);
    seen |= (rest & pattern.run) + pattern.low;
  }
  uint64_t all = 0;
  for (size_t i = 0; i < sizeof seen / sizeof all; ++i) all |= seen[i];
  return (all & pattern.sign) != 0;
}

using Words128 [[gnu::vector_size(16)]] = uint64_t;

#if defined(__x86_64__)
using Words256 [[gnu::vector_size(32)]] = uint64_t;

[[gnu::target("avx2")]] bool scan_with_avx2(Pattern pattern, std::span<const std::byte> values) {
  return scan<Words256>(pattern, values);
}
#endif

}  // namespace

bool has_non_finite(proto::Dtype dtype, std::span<const std::byte> values) {
  if (dtype < proto::Dtype::kFloat16) return false;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return scan_with_avx2(pattern_of(dtype), values);
#endif
  return scan<Words128>(pattern_of(dtype), values);
}

}  // namespace allsum::server
