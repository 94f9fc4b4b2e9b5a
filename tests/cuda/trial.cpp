#include "tests/cuda/trial.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <stdexcept>

#include "common/base/text.hpp"

namespace allsum::test {
namespace {

using reference::Bytes;

constexpr size_t kMargin = 24;  // leaves the buffers aligned to their element and little more

// NCCL rounds inside a node, in an order of its own. These values differ by rank and position, and their sums
// are exact in any order: integers wrap, and the others are small whole numbers.
Bytes exact_input(const Recipe& recipe, int rank, size_t count) {
  if (recipe.dtype <= Dtype::kUint64) return reference::make_input(recipe.dtype, rank, count, recipe.seed);
  const Bytes random = reference::make_input(Dtype::kUint32, rank, count, recipe.seed);
  const uint32_t range = size_of(recipe.dtype) > 2 && recipe.op != Op::kProd ? 100'001
                         : recipe.op == Op::kProd                            ? 3
                                                                             : 15;
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, &random[i * 4], 4);
    values[i] = static_cast<float>(static_cast<int>(bits % range) - static_cast<int>(range / 2));
  }
  return reference::convert(Dtype::kFloat32, recipe.dtype, std::as_bytes(std::span(values)));
}

Memory allocate(cudaError_t (*get)(void**, size_t), cudaError_t (*free)(void*), size_t bytes) {
  void* memory = nullptr;
  ok(get(&memory, bytes));
  return {static_cast<std::byte*>(memory), free};
}

}  // namespace

void expect(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error("expected " + what);
}

void ok(allsum_status status) {
  if (status != ALLSUM_OK)
    throw std::runtime_error(cat(allsum_status_name(status), ": ", allsum_cuda_last_error()));
}

void ok(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

Memory on_gpu(size_t bytes) { return allocate(cudaMalloc, cudaFree, bytes); }
Memory pinned(size_t bytes) { return allocate(cudaMallocHost, cudaFreeHost, bytes); }

Trial::Trial(const Recipe& recipe, allsum_cuda_comm* comm)
    : recipe_(recipe),
      comm_(comm),
      rank_(allsum_cuda_comm_rank(comm)),
      world_size_(allsum_cuda_comm_world_size(comm)),
      host_(nullptr, cudaFreeHost),
      spare_(nullptr, cudaFree),
      device_(nullptr, cudaFree) {
  const size_t block = recipe.count * size_of(recipe.dtype);
  const Bytes input = input_of(rank_);
  recv_bytes_ = recipe.kind == Kind::kAllGather ? block * world_size_ : block;
  send_at_ = kMargin + (recipe.in_place && recipe.kind == Kind::kAllGather ? block * rank_ : 0);
  recv_at_ = kMargin + (recipe.in_place && recipe.kind == Kind::kReduceScatter ? block * rank_ : 0);
  if (!recipe.in_place) recv_at_ += input.size() + kMargin;
  before_.assign(std::max(send_at_ + input.size(), recv_at_ + recv_bytes_) + kMargin, std::byte{0x5a});
  std::ranges::copy(input, before_.begin() + static_cast<ptrdiff_t>(send_at_));

  host_ = pinned(before_.size());
  spare_ = on_gpu(before_.size());
  device_ = on_gpu(before_.size());
  std::ranges::copy(before_, host_.get());
}

Bytes Trial::input_of(int rank) const {
  return exact_input(recipe_, rank, recipe_.count * (recipe_.kind == Kind::kReduceScatter ? world_size_ : 1));
}

void Trial::queue(cudaStream_t stream) { ok(try_to_queue(stream)); }

allsum_status Trial::try_to_queue(cudaStream_t stream) {
  // The copy on the GPU stands for the kernel that computes the input.
  cudaMemcpyAsync(spare_.get(), host_.get(), before_.size(), cudaMemcpyHostToDevice, stream);
  cudaMemcpyAsync(device_.get(), spare_.get(), before_.size(), cudaMemcpyDeviceToDevice, stream);
  const allsum_status status = call(stream);
  cudaMemcpyAsync(host_.get(), device_.get(), before_.size(), cudaMemcpyDeviceToHost, stream);
  return status;
}

allsum_status Trial::call(cudaStream_t stream) const {
  const std::byte* send = device_.get() + send_at_;
  std::byte* recv = device_.get() + recv_at_;
  const auto [count, kind, type, operation, in_place, root, seed] = recipe_;
  const auto dtype = static_cast<int>(type);
  const auto op = static_cast<int>(operation);
  switch (kind) {
    case Kind::kReduceScatter:
      return allsum_cuda_reduce_scatter(send, recv, count, dtype, op, comm_, stream);
    case Kind::kAllGather:
      return allsum_cuda_allgather(send, recv, count, dtype, comm_, stream);
    case Kind::kBroadcast:
      return allsum_cuda_broadcast(rank_ == root ? send : nullptr, recv, count, dtype, root, comm_, stream);
    case Kind::kReduce:
      return allsum_cuda_reduce(send, rank_ == root ? recv : nullptr, count, dtype, op, root, comm_, stream);
    default:
      return allsum_cuda_allreduce(send, recv, count, dtype, op, comm_, stream);
  }
}

Bytes Trial::wanted() const {
  if (recipe_.kind == Kind::kBroadcast) return input_of(recipe_.root);
  if (recipe_.kind == Kind::kReduce && rank_ != recipe_.root) return {};
  std::vector<Bytes> inputs;
  Bytes gathered;
  for (int rank = 0; rank < world_size_; ++rank) {
    const Bytes input = input_of(rank);
    const auto mine = input.begin() +
                      static_cast<ptrdiff_t>(recipe_.kind == Kind::kReduceScatter ? recv_bytes_ * rank_ : 0);
    if (reduces(recipe_.kind)) {
      inputs.emplace_back(mine, mine + static_cast<ptrdiff_t>(recv_bytes_));
    } else {
      gathered.insert(gathered.end(), input.begin(), input.end());
    }
  }
  return reduces(recipe_.kind) ? reference::fold(recipe_.dtype, recipe_.op, inputs) : gathered;
}

void Trial::verify() const {
  Bytes after = before_;
  std::ranges::copy(wanted(), after.begin() + static_cast<ptrdiff_t>(recv_at_));
  const std::string difference = reference::difference(recipe_.dtype, {host_.get(), after.size()}, after);
  expect(difference.empty(),
         cat("the exact ", name_of(recipe_.kind), " (", name_of(recipe_.op), ") of ", recipe_.count, " ",
             name_of(recipe_.dtype), recipe_.in_place ? " in place" : "", ": ", difference));
}

void run_trials(std::span<const Recipe> recipes, allsum_cuda_comm* comm,
                std::span<const cudaStream_t> streams) {
  std::deque<Trial> trials;
  for (const Recipe& recipe : recipes) trials.emplace_back(recipe, comm);
  for (size_t i = 0; i < trials.size(); ++i) trials[i].queue(streams[i % streams.size()]);
  for (cudaStream_t stream : streams) ok(cudaStreamSynchronize(stream));
  ok(allsum_cuda_comm_error(comm));
  for (const Trial& trial : trials) trial.verify();
}

std::vector<Recipe> allreduce_recipes(size_t slice_bytes, size_t slots, int gpus) {
  const size_t slice = slice_bytes / sizeof(float) * gpus;
  std::vector<Recipe> recipes;
  for (const size_t count :
       {size_t{0}, size_t{1}, size_t{7}, slice - 1, slice, slice + 1, (2 * slots + 1) * slice + 37}) {
    for (const bool in_place : {false, true}) {
      const Op op = recipes.size() % 4 == 1 || recipes.size() % 4 == 2 ? Op::kAvg : Op::kSum;
      recipes.push_back({.count = count, .op = op, .in_place = in_place, .seed = recipes.size()});
    }
  }
  recipes.push_back({.count = slice + 3, .dtype = Dtype::kInt32, .op = Op::kAvg});
  return recipes;
}

std::vector<Recipe> other_collective_recipes(size_t slice_bytes, int world_size) {
  std::vector<Recipe> recipes;
  for (const Kind kind : {Kind::kReduceScatter, Kind::kAllGather, Kind::kBroadcast, Kind::kReduce}) {
    for (const bool in_place : {false, true}) {
      const int root = in_place ? world_size / 2 : world_size - 1;
      recipes.push_back({slice_bytes / 4 * 3 + 5, kind, Dtype::kFloat32, in_place ? Op::kAvg : Op::kSum,
                         in_place, root, recipes.size()});
      recipes.push_back({in_place ? 3U : 0U, kind, Dtype::kInt64, Op::kAvg, in_place, 0, recipes.size()});
    }
  }
  return recipes;
}

}  // namespace allsum::test
