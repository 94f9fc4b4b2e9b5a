// How fast each instruction set's sums read their inputs from memory, as a multiple of the speed at which
// memcpy copies the same bytes. Exits with 1 if the chosen set's 8-way fp32, fp16 or bf16 sum is the slower.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <random>
#include <string>
#include <vector>

#include "common/reduce/kernels.hpp"

namespace {

using allsum::proto::Dtype;
using allsum::reduce::Kernels;

constexpr size_t kInputBytes = size_t{256} << 20;  // of all inputs together; well past the last-level cache
constexpr size_t kChunkBytes = 16384;
constexpr size_t kRounds = 7;

struct Case {
  Dtype dtype;
  size_t inputs;
  bool has_target = false;
};

constexpr std::array<Case, 10> kCases = {{{Dtype::kFloat32, 8, true},
                                          {Dtype::kFloat16, 8, true},
                                          {Dtype::kBfloat16, 8, true},
                                          {Dtype::kFloat8E4M3, 8},
                                          {Dtype::kFloat8E5M2, 8},
                                          {Dtype::kFloat32, 2},
                                          {Dtype::kFloat32, 64},
                                          {Dtype::kFloat32, 256},
                                          {Dtype::kBfloat16, 256},
                                          {Dtype::kFloat32, 4096}}};

// CPU time, which leaves out the time that other processes take from this one.
template <class Work>
double seconds_for(Work work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

class Bench {
 public:
  Bench() : in_(kInputBytes), out_(kInputBytes) {
    // These bytes spell normal values of either sign in every type.
    std::mt19937_64 random;
    for (size_t at = 0; at < kInputBytes; at += sizeof(uint64_t)) {
      const uint64_t bits = (random() & 0x8787878787878787) | 0x3838383838383838;
      std::memcpy(&in_[at], &bits, sizeof(bits));
    }
  }

  // Each round times both, so that a change in the machine's load moves both.
  double ratio(const Kernels& kernels, const Case& sum) {
    std::vector<double> to_whole(kRounds), to_chunked(kRounds);
    for (size_t round = 0; round < kRounds; ++round) {
      const double whole = time_copy(kInputBytes);
      const double summing = time_sum(kernels, sum);
      const double chunked = time_copy(kChunkBytes);
      to_whole[round] = whole / summing;
      to_chunked[round] = chunked / summing;
      copy_seconds_.push_back(std::min(whole, chunked));
    }
    // memcpy works differently on large and small blocks. The faster way counts.
    return std::min(median(to_whole), median(to_chunked));
  }

  double copy_bytes_per_second() const { return kInputBytes / median(copy_seconds_); }

 private:
  double time_copy(size_t piece) {
    // Called through a pointer, so that it is the C library's and the compiler cannot drop or replace it.
    void* (*volatile copy)(void*, const void*, size_t) = std::memcpy;
    return seconds_for([&] {
      for (size_t at = 0; at < kInputBytes; at += piece) copy(&out_[at], &in_[at], piece);
    });
  }

  double time_sum(const Kernels& kernels, const Case& sum) {
    const size_t bytes_each = kInputBytes / sum.inputs;
    std::vector<const std::byte*> inputs(sum.inputs);
    return seconds_for([&] {
      for (size_t at = 0; at < bytes_each; at += kChunkBytes) {
        for (size_t rank = 0; rank < sum.inputs; ++rank) inputs[rank] = &in_[rank * bytes_each + at];
        kernels.fold(sum.dtype, allsum::proto::Op::kSum, inputs.data(), inputs.size(), &out_[at],
                     kChunkBytes / size_of(sum.dtype), 1);
      }
    });
  }

  std::vector<std::byte> in_;
  std::vector<std::byte> out_;
  std::vector<double> copy_seconds_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc > 1) {
    std::fprintf(stderr, "usage: %s (it takes no arguments)\n", argv[0]);
    return 2;
  }
  std::vector<allsum::reduce::Candidate> sets = allsum::reduce::candidates();
  const Kernels* chosen = nullptr;
  const double choosing = seconds_for([&] { chosen = &allsum::reduce::choose(sets); });
  if (sets.size() > 1) sets.pop_back();  // the scalar kernels would take most of the run

  std::printf("Input read per second, as a multiple of memcpy\n%-12s %6s", "type", "inputs");
  for (const auto& set : sets) std::printf(" %7s", set.kernels->name);
  Bench bench;
  bool met = true;
  for (const Case& sum : kCases) {
    std::printf("\n%-12s %6zu", std::string(name_of(sum.dtype)).c_str(), sum.inputs);
    for (const auto& set : sets) {
      const double ratio = bench.ratio(*set.kernels, sum);
      std::printf(" %7.2f", ratio);
      if (sum.has_target && set.kernels == chosen && ratio < 1) met = false;
    }
  }
  std::printf("\nmemcpy copied %.1f GB/s. Choosing %s took %.1f ms.\n", bench.copy_bytes_per_second() / 1e9,
              chosen->name, choosing * 1e3);
  std::printf("Its 8-way float32, float16 and bfloat16 sums %s up with memcpy.\n",
              met ? "keep" : "do not all keep");
  return met ? 0 : 1;
}
