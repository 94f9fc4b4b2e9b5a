#include "common/reduce/reduce.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <atomic>

#include "common/reduce/kernels.hpp"

namespace allsum::reduce {
namespace {

#if defined(__x86_64__)
// Older versions of Clang do not know F16C by name.
bool has_f16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}
#endif

}  // namespace

std::vector<Candidate> candidates() {
  std::vector<Candidate> found;
#if defined(__x86_64__)
  // xsimd 8.1's own detection reads the wrong CPUID words, and does not ask whether the operating system
  // saves the wide registers.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512cd") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    // QEMU cannot emulate AVX-512, so a build may have passed its tests without ever running these.
    found.push_back({&kAvx512, true});
  }
  if (__builtin_cpu_supports("avx2") && has_f16c()) found.push_back({&kAvx2, false});
  found.push_back({&kSse2, false});
#elif defined(__aarch64__)
  found.push_back({&kNeon, false});
#endif
  found.push_back({&kScalar, false});
  return found;
}

const Kernels& choose(std::span<const Candidate> best_first) {
  for (const Candidate& candidate : best_first) {
    if (!candidate.needs_self_check || passes_self_check(*candidate.kernels)) return *candidate.kernels;
  }
  return kScalar;
}

// An atomic, since the lock of a guarded static could be left held in a forked child. Threads that race here
// make the same choice.
const Kernels& chosen() {
  static constinit std::atomic<const Kernels*> kernels = nullptr;
  if (kernels == nullptr) kernels = &choose(candidates());
  return *kernels;
}

void fold(proto::Dtype dtype, proto::Op op, std::span<const std::byte* const> inputs, std::byte* out,
          size_t count) {
  chosen().fold(dtype, op, inputs.data(), inputs.size(), out, count, inputs.size());
}

void divide_sum(proto::Dtype dtype, std::span<const std::byte* const> inputs, size_t divisor, std::byte* out,
                size_t count) {
  chosen().fold(dtype, proto::Op::kAvg, inputs.data(), inputs.size(), out, count, divisor);
}

std::string_view instruction_set() { return chosen().name; }

}  // namespace allsum::reduce
