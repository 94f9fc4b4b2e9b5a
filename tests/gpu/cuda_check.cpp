// One rank of tests/gpu/check-cuda.sh and benchmarks/cuda/overlap.py. It is built for real and fake CUDA.
//
//   cuda-check gpus         print how many GPUs there are
//   cuda-check results      check every collective, and the refusal of stream capture
//   cuda-check threads N    the same, as a job of N threads on one node
//   cuda-check lose-rank    the last rank exits in mid-call; the others must be released and told
//   cuda-check shrink       rank 0 exits in mid-call; its node must be given up, and the others go on
//   cuda-check time BYTES   time an all-reduce, and each of its stages alone; rank 0 prints JSON
#include <algorithm>
#include <allsum/allsum.hpp>
#include <cstdio>
#include <future>

#include "common/base/text.hpp"
#include "tests/cuda/checked_call.hpp"

namespace allsum::test {
namespace {

constexpr size_t kSlice = 16 << 10;
constexpr size_t kSlots = 3;

int gpu_count() {
  int count = 0;
  ok(cudaGetDeviceCount(&count));
  return count;
}

// Calls that cross many slices stay small with these.
constexpr allsum_cuda_options kSmallSlices{sizeof(allsum_cuda_options), -1,    nullptr, nullptr,
                                           4096 + kSlots * kSlice,      kSlice};

void check_results(const GpuRank& self) {
  std::vector<CallSpec> specs = allreduce_specs(kSlice, kSlots, self.counters().gpus_per_node);
  std::ranges::copy(other_collective_specs(kSlice, self.world_size), std::back_inserter(specs));
  std::ranges::copy(narrow_wire_specs(kSlice, self.world_size), std::back_inserter(specs));
  for (const Dtype dtype : {Dtype::kFloat16, Dtype::kBfloat16, Dtype::kFloat64, Dtype::kUint8}) {
    specs.push_back({.count = 10'001, .dtype = dtype});
  }
  self.check_calls(specs);

  cudaGraph_t graph = nullptr;
  ok(cudaStreamBeginCapture(self.streams[0], cudaStreamCaptureModeThreadLocal));
  const allsum_status captured = self.sum(nullptr, nullptr, 0);
  ok(cudaStreamEndCapture(self.streams[0], &graph));
  expect(captured == ALLSUM_INVALID_ARGUMENT, "stream capture to be refused");
  if (self.rank > 0) return;
  std::printf("%d nodes of %d GPUs: %zu calls are exact\n", self.counters().nodes,
              self.counters().gpus_per_node, specs.size());
}

void check_threads(int count) {
  std::vector<std::future<void>> ranks(count);
  for (int rank = 0; rank < count; ++rank) {
    ranks[rank] = std::async(std::launch::async, [=] {
      const allsum_options options{sizeof options, rank, count};
      GpuRank self(rank);
      ok(self.join(&options, &kSmallSlices));
      check_results(self);
    });
  }
  for (std::future<void>& rank : ranks) rank.get();
}

void lose_rank(const GpuRank& self) {
  constexpr size_t kCount = 1 << 18;
  const Memory values = on_gpu(kCount * sizeof(float));
  ok(self.sum(values.get(), values.get(), 1));
  self.finish();
  allsum_status status = self.sum(values.get(), values.get(), kCount);
  if (self.rank == self.world_size - 1) std::_Exit(0);
  if (status == ALLSUM_OK) self.sum(values.get(), values.get(), 1);  // in case the first got through
  ok(cudaStreamSynchronize(self.streams[0]));
  status = allsum_cuda_comm_error(self.comm);
  expect(status == ALLSUM_PEER_LOST, cat("a lost peer, not ", allsum_status_name(status)));
  std::printf("released: %s\n", allsum_cuda_last_error());
}

// The ranks must be numbered node by node.
void shrink(GpuRank& self) {
  const int local_size = self.counters().gpus_per_node;
  const int old_rank = self.rank;
  self.check_calls({{.count = 1000}});
  {
    CheckedCall call({.count = 1 << 18}, self);
    call.queue();
    if (old_rank == 0) std::_Exit(0);
    self.sum(nullptr, nullptr, 0);  // in case the first got through
    ok(cudaStreamSynchronize(self.streams[0]));
  }
  expect(allsum_cuda_comm_error(self.comm) == ALLSUM_PEER_LOST, "a lost peer");
  const uint64_t finished = self.counters().calls;
  const allsum_status status = self.shrink();
  if (old_rank < local_size) return expect(status == ALLSUM_PEER_LOST, "the lost rank's node to be given up");
  ok(status);
  expect(self.rank == old_rank - local_size, "the old order of the ranks");
  expect(self.change().ends_with(cat("last call ", finished)), "all survivors to hold the same calls");
  check_results(self);
  std::printf("shrunk: %s\n", self.change().c_str());
}

// The median of three runs, each after `prepare`.
double seconds_for(const std::function<void()>& prepare, const std::function<void()>& work) {
  std::array<double, 3> times{};
  for (double& time : times) {
    prepare();
    const auto start = std::chrono::steady_clock::now();
    work();
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[1];
}

// The ranks must be numbered node by node.
void time_stages(const GpuRank& self, size_t bytes) {
  const int local_size = self.counters().gpus_per_node;
  const size_t count = bytes / sizeof(float);
  const Memory device = on_gpu(bytes);
  const Memory pinned_memory = pinned(bytes);
  const std::span host(reinterpret_cast<float*>(pinned_memory.get()), count);
  const auto fill = [&] {
    for (size_t i = 0; i < count; ++i) host[i] = static_cast<float>((self.rank + 1) * (i % 1021 + 1));
  };
  const auto copy = [&](void* to, const void* from, size_t size) {
    ok(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, self.streams[0]));
    self.finish();
  };
  const Memory token = on_gpu(sizeof(float));
  const auto line_up = [&] {
    ok(self.sum(token.get(), token.get(), 1));
    self.finish();
  };

  fill();
  const double from_host = seconds_for(line_up, [&] { copy(device.get(), host.data(), bytes / local_size); });
  const double to_host = seconds_for(line_up, [&] { copy(host.data(), device.get(), bytes / local_size); });
  const std::string job = cat(std::getenv("ALLSUM_JOB"), "-host-", self.rank % local_size);
  Communicator rail(allsum_options{sizeof(allsum_options), self.rank / local_size, self.counters().nodes,
                                   nullptr, job.c_str()});
  const double link =
      seconds_for(line_up, [&] { rail.allreduce(host.data(), host.data(), count / local_size); });

  fill();
  const Memory result = on_gpu(bytes);
  copy(device.get(), host.data(), bytes);
  const double call = seconds_for(line_up, [&] {
    ok(self.sum(device.get(), result.get(), count));
    self.finish();
  });
  copy(host.data(), result.get(), bytes);
  const size_t ranks_sum = self.world_size * (self.world_size + 1) / 2;
  size_t wrong = 0;
  for (size_t i = 0; i < count; ++i) wrong += host[i] != static_cast<float>(ranks_sum * (i % 1021 + 1));
  expect(wrong == 0, "the timed call's result to be exact");
  if (self.rank > 0) return;
  std::printf(
      "{\"bytes\": %zu, \"copy_to_host\": %.6f, \"link\": %.6f, \"copy_from_host\": %.6f, \"call\": %.6f}\n",
      bytes, to_host, link, from_host, call);
}

void run(const std::string& mode, size_t number) {
  const char* local_rank = std::getenv("LOCAL_RANK");
  const int gpu = std::atoi(local_rank ? local_rank : "0") % gpu_count();
  if (mode == "gpus") {
    std::printf("%d\n", gpu_count());
    return;
  }
  if (mode == "threads" && number > 0) return check_threads(static_cast<int>(number));
  const bool times = mode == "time" && number > 0 && std::getenv("ALLSUM_JOB");
  expect(times || mode == "results" || mode == "lose-rank" || mode == "shrink",
         "gpus, results, threads N, lose-rank, shrink, or time BYTES with ALLSUM_JOB set");
  GpuRank self(gpu);
  ok(self.join(nullptr, times ? nullptr : &kSmallSlices));
  if (times) time_stages(self, number);
  if (mode == "results") check_results(self);
  if (mode == "lose-rank") lose_rank(self);
  if (mode == "shrink") shrink(self);
}

}  // namespace
}  // namespace allsum::test

int main(int argc, char** argv) {
  try {
    allsum::test::run(argc > 1 ? argv[1] : "", argc > 2 ? std::stoull(argv[2]) : 0);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cuda-check: %s\n", error.what());
    return 1;
  }
}
