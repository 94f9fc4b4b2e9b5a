#include "benchmarks/allreduce/timing.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <sstream>
#include <stdexcept>

#include "common/base/text.hpp"
#include "common/config/values.hpp"

namespace allsum::lab {
namespace {

// Small whole numbers, so that any order of addition gives the same sum. None is zero, which allsum skips.
int position_part(size_t position) { return 1 + static_cast<int>(position * 0x9e3779b97f4a7c15 >> 56); }

void fill(std::span<float> data, int rank) {
  for (size_t i = 0; i < data.size(); ++i) data[i] = static_cast<float>(position_part(i) + rank);
}

// The first call after a fill is exact. Each later one multiplies by the world size, and may round.
void check(std::span<const float> data, int world_size, int calls) {
  const int rank_parts = world_size * (world_size - 1) / 2;
  const double growth = std::pow(world_size, calls - 1);
  const double tolerance = 1e-7 * world_size * (calls - 1);
  for (size_t i = 0; i < data.size(); ++i) {
    const double expected = (position_part(i) * world_size + rank_parts) * growth;
    if (!(std::abs(data[i] - expected) <= tolerance * expected)) {
      throw std::runtime_error(cat("wrong sum at element ", i, " of ", data.size()));
    }
  }
}

// The median of the means of three runs of calls. A plain median would misjudge an algorithm in which a rank
// that is ahead sees long and short calls in turn, and a plain mean would count a stall of the machine.
double typical(std::span<const double> seconds) {
  std::vector<double> means;
  for (size_t runs_left = std::min<size_t>(3, seconds.size()); runs_left > 0; --runs_left) {
    const auto run = seconds.first(seconds.size() / runs_left);
    means.push_back(std::accumulate(run.begin(), run.end(), 0.0) / static_cast<double>(run.size()));
    seconds = seconds.subspan(run.size());
  }
  std::ranges::sort(means);
  return means[means.size() / 2];
}

}  // namespace

std::vector<Step> parse_steps(const std::string& text) {
  std::vector<Step> steps;
  std::istringstream stream(text);
  for (std::string bytes, calls; std::getline(stream, bytes, 'x') && std::getline(stream, calls, ',');) {
    steps.push_back({std::max<size_t>(config::parse_bytes("a step's size", bytes) / sizeof(float), 1),
                     static_cast<int>(config::parse_integer("a step's calls", calls, 1, 1'000'000))});
  }
  if (steps.empty()) config::reject("the steps", text, "steps such as 1024x50,16777216x3");
  return steps;
}

void run_steps(const std::vector<Step>& steps, int rank, int world_size, const Contender& contender) {
  // Each call multiplies the values by the world size; they must stay finite.
  const auto calls_per_fill = static_cast<size_t>(100 / std::log2(world_size + 1));
  for (const Step& step : steps) {
    std::vector<float> data(step.count);
    const std::function<void()> allreduce = contender(data);
    fill(data, rank);
    allreduce();
    check(data, world_size, 1);

    std::vector<double> seconds(static_cast<size_t>(step.timed_calls));
    for (size_t i = 0; i < seconds.size(); ++i) {
      if ((i + 1) % calls_per_fill == 0) fill(data, rank);
      const auto start = std::chrono::steady_clock::now();
      allreduce();
      seconds[i] = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    check(data, world_size, static_cast<int>(seconds.size() % calls_per_fill) + 1);
    std::printf("%zu %.9f\n", step.count * sizeof(float), typical(seconds));
    std::fflush(stdout);
  }
}

}  // namespace allsum::lab

int main(int argc, char** argv) {
  using allsum::lab::kUsage;
  try {
    if (argc - 1 <= std::ranges::count(kUsage, ' '))
      throw std::invalid_argument(allsum::cat("takes ", kUsage));
    allsum::lab::run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return 1;
  }
}
