// All-reduces of normal values whose scale runs from 1e-6 to 10 along the buffer, on ALLSUM_WIRE's wire.
// Each rank prints a call's median and mean time, its own CPU time a call, and on rank 0 the largest
// error of any stretch.
#include <algorithm>
#include <allsum/allsum.hpp>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <ctime>
#include <numeric>
#include <random>

#include "benchmarks/allreduce/timing.hpp"

namespace allsum::lab {
namespace {

constexpr size_t kStretches = 70;  // ten for each power of ten

std::vector<float> values_of(int rank, size_t count) {
  std::mt19937 random(rank);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i)
    values[i] = normal(random) * std::pow(10.0F, -6 + 7 * static_cast<float>(i) / static_cast<float>(count));
  return values;
}

// A stretch's error is its distance from the fp64 sum, over that sum's norm.
double largest_error(const std::vector<float>& result, int world_size) {
  std::vector<double> exact(result.size());
  for (int rank = 0; rank < world_size; ++rank)
    std::ranges::transform(exact, values_of(rank, result.size()), exact.begin(), std::plus());
  std::vector<double> errors(kStretches), norms(kStretches);
  for (size_t i = 0; i < result.size(); ++i) {
    if (!std::isfinite(result[i])) throw std::runtime_error("a sum is not finite");
    errors[i * kStretches / result.size()] += std::pow(result[i] - exact[i], 2);
    norms[i * kStretches / result.size()] += std::pow(exact[i], 2);
  }
  std::ranges::transform(errors, norms, errors.begin(), std::divides());
  return std::sqrt(std::ranges::max(errors));
}

}  // namespace

const std::string_view kUsage = "STEP";

void run(const std::vector<std::string>& arguments) {
  const auto [count, calls] = parse_steps(arguments[0]).front();
  Communicator comm;
  const std::vector<float> input = values_of(comm.rank(), count);
  std::vector<float> result(count);
  comm.allreduce(input.data(), result.data(), count);
  comm.barrier();

  std::vector<double> seconds(calls);
  const std::clock_t cpu_before = std::clock();
  for (double& call : seconds) {
    const auto start = std::chrono::steady_clock::now();
    comm.allreduce(input.data(), result.data(), count);
    call = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  const double cpu = static_cast<double>(std::clock() - cpu_before) / CLOCKS_PER_SEC / calls;
  comm.barrier();
  std::ranges::sort(seconds);
  const double error = comm.rank() == 0 ? largest_error(result, comm.world_size()) : 0;
  std::printf("%.9f %.9f %.9f %.9f\n", seconds[seconds.size() / 2],
              std::reduce(seconds.begin(), seconds.end()) / calls, cpu, error);
}

}  // namespace allsum::lab
