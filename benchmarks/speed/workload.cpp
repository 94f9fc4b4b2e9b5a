// Workloads other than one dense call after another. The rows beside this file read what they print.
#include <algorithm>
#include <allsum/allsum.hpp>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <numeric>
#include <random>

#include "benchmarks/allreduce/timing.hpp"
#include "client/cli/input/models.hpp"

namespace allsum::lab {
namespace {

constexpr size_t kRowFloats = 512;
constexpr int kTimedSteps = 5;

struct Workload {
  std::vector<size_t> counts;  // of the calls of one step
  std::vector<float> input;
  std::vector<float> expected;
};

float value(size_t position, int rank) { return static_cast<float>(1 + position % 251 + rank); }

// Each rank has values in a seeded `share` of the rows, and zeros elsewhere.
Workload make(std::vector<size_t> counts, double share, const Communicator& comm) {
  const size_t total = std::accumulate(counts.begin(), counts.end(), size_t{0});
  Workload work{std::move(counts), std::vector<float>(total), std::vector<float>(total)};
  for (int rank = 0; rank < comm.world_size(); ++rank) {
    std::mt19937 random(rank);
    for (size_t row = 0; row < total; row += kRowFloats) {
      if (!std::bernoulli_distribution(share)(random)) continue;
      for (size_t i = row; i < std::min(total, row + kRowFloats); ++i) {
        work.expected[i] += value(i, rank);
        if (rank == comm.rank()) work.input[i] = value(i, rank);
      }
    }
  }
  return work;
}

// BERT-large's 391 tensors, in the order of the backward pass, each at 1/64 of its size.
std::vector<size_t> bert_gradients() {
  std::vector<size_t> counts;
  std::ranges::transform(cli::parse_model("the model", "bert-large").tensors, std::back_inserter(counts),
                         [](const cli::Model::Tensor& tensor) { return tensor.parameters / 64; });
  std::ranges::reverse(counts);
  return counts;
}

double time_step(Communicator& comm, const Workload& work) {
  std::vector<float> data = work.input;
  comm.barrier();
  const auto start = std::chrono::steady_clock::now();
  std::vector<Request> requests;
  float* next = data.data();
  for (const size_t count : work.counts) {
    requests.push_back(comm.iallreduce(next, next, count));
    next += count;
  }
  requests.back().wait();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  comm.barrier();
  if (data != work.expected) throw std::runtime_error("wrong sum");
  return time.count();
}

// The time of a dense call with the search for zero blocks over that without. The two take turns, so that the
// machine's noise hits both alike.
double cost_of_search() {
  Communicator searching;
  setenv("ALLSUM_SKIP_ZEROS", "off", 1);  // the first communicator has read its settings
  Communicator plain;
  const Workload work = make({16 << 20}, 1, plain);
  std::vector<double> ratios(151);
  for (size_t pair = 0; pair < ratios.size(); ++pair) {
    const double first = time_step(pair % 2 == 0 ? searching : plain, work);
    const double second = time_step(pair % 2 == 0 ? plain : searching, work);
    ratios[pair] = pair % 2 == 0 ? first / second : second / first;
  }
  std::ranges::sort(ratios);
  return ratios[ratios.size() / 2];
}

// Prints "BYTES SECONDS" for a step.
void time_steps(Communicator& comm, const Workload& work) {
  std::vector<double> seconds(kTimedSteps);
  for (double& step : seconds) step = time_step(comm, work);
  std::ranges::sort(seconds);
  std::printf("%zu %.9f\n", work.input.size() * sizeof(float), seconds[kTimedSteps / 2]);
}

// Calls of one size, one after another, for as long as rank 0 says. It prints the time at which each ends, on
// the clock that Python calls monotonic.
void loop(size_t bytes, double seconds) {
  const auto now = [] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  };
  Communicator comm;
  const Workload work = make({bytes / sizeof(float)}, 1, comm);
  std::vector<float> input = work.input;
  std::vector<float> output(input.size());
  for (const double end = now() + seconds; output[0] >= 0;) {
    if (comm.rank() == 0 && now() > end) input[0] = -1e9;
    comm.allreduce(input.data(), output.data(), input.size());
    if (!std::equal(output.begin() + 1, output.end(), work.expected.begin() + 1))
      throw std::runtime_error("wrong sum");
    if (comm.rank() == 0) std::printf("%.6f\n", now());
    std::fflush(stdout);
  }
}

// Makes up to `count` communicators, and prints how many it got and this process's descriptors and threads.
void make_communicators(size_t count, size_t bytes) {
  std::deque<Communicator> comms;
  try {
    while (comms.size() < count) comms.emplace_back();
  } catch (const Error& error) {
    if (error.status() != ALLSUM_REFUSED) throw;
  }
  for (Communicator& comm : comms) {
    if (bytes > 0) time_step(comm, make({bytes / sizeof(float)}, 1, comm));
  }
  const auto entries = [](const char* folder) {
    return std::ranges::distance(std::filesystem::directory_iterator(folder));
  };
  std::printf("%zu %td %td\n", comms.size(), entries("/proc/self/fd") - 1, entries("/proc/self/task"));
  comms.front().barrier();
  std::exit(0);  // the exit hook closes them all at once
}

}  // namespace

const std::string_view kUsage = "bert|sparse|search|loop|communicators";

void run(const std::vector<std::string>& arguments) {
  const std::string& name = arguments[0];
  if (name == "search") return void(std::printf("%.4f\n", cost_of_search()));
  if (name == "loop") return loop(std::stoul(arguments.at(1)), std::stod(arguments.at(2)));
  if (name == "communicators")
    return make_communicators(std::stoul(arguments.at(1)), std::stoul(arguments.at(2)));
  if (name != "bert" && name != "sparse") throw std::invalid_argument("takes " + std::string(kUsage));
  Communicator comm;
  time_steps(comm, name == "bert" ? make(bert_gradients(), 1, comm) : make({4 << 20}, 0.02, comm));
}

}  // namespace allsum::lab
