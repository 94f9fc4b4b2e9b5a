#include "tests/cuda/checked_call.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <stdexcept>

#include "client/lib/wire_choice.hpp"
#include "common/base/text.hpp"
#include "tests/support/copy_bytes.hpp"

namespace allsum::test {
namespace {

using reference::Bytes;

constexpr size_t kMargin = 24;  // leaves the buffers aligned to their element and little more

// NCCL rounds inside a node, in an order of its own. These values differ by rank and position, and their sums
// are exact in any order: integers wrap, and the others are small whole numbers.
Bytes exact_input(const CallSpec& spec, int rank, size_t count) {
  if (spec.dtype <= Dtype::kUint64) return reference::make_input(spec.dtype, rank, count, spec.seed);
  const Bytes random = reference::make_input(Dtype::kUint32, rank, count, spec.seed);
  const uint32_t range = size_of(spec.dtype) > 2 && spec.op != Op::kProd ? 100'001
                         : spec.op == Op::kProd                          ? 3
                                                                         : 15;
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, &random[i * 4], 4);
    values[i] = static_cast<float>(static_cast<int>(bits % range) - static_cast<int>(range / 2));
  }
  return reference::convert(Dtype::kFloat32, spec.dtype, std::as_bytes(std::span(values)));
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

CheckedCall::CheckedCall(const CallSpec& spec, const GpuRank& owner, size_t stream)
    : spec_(spec), owner_(owner), stream_(owner.streams[stream]) {
  const size_t block = spec.count * size_of(spec.dtype);
  const Bytes input = input_of(owner_.rank);
  recv_bytes_ = spec.kind == Kind::kAllGather ? block * owner_.world_size : block;
  send_at_ = kMargin + (spec.in_place && spec.kind == Kind::kAllGather ? block * owner_.rank : 0);
  recv_at_ = kMargin + (spec.in_place && spec.kind == Kind::kReduceScatter ? block * owner_.rank : 0);
  if (!spec.in_place) recv_at_ += input.size() + kMargin;
  before_.assign(std::max(send_at_ + input.size(), recv_at_ + recv_bytes_) + kMargin, std::byte{0x5a});
  copy_bytes(input, before_.data() + send_at_);

  host_ = pinned(before_.size());
  spare_ = on_gpu(before_.size());
  device_ = on_gpu(before_.size());
  copy_bytes(before_, host_.get());
}

Bytes CheckedCall::input_of(int rank) const {
  return exact_input(spec_, rank, spec_.count * (spec_.kind == Kind::kReduceScatter ? owner_.world_size : 1));
}

allsum_status CheckedCall::queue() {
  // The copy on the GPU stands for the kernel that computes the input.
  cudaMemcpyAsync(spare_.get(), host_.get(), before_.size(), cudaMemcpyHostToDevice, stream_);
  cudaMemcpyAsync(device_.get(), spare_.get(), before_.size(), cudaMemcpyDeviceToDevice, stream_);
  const allsum_status status = queue_collective();
  cudaMemcpyAsync(host_.get(), device_.get(), before_.size(), cudaMemcpyDeviceToHost, stream_);
  return status;
}

allsum_status CheckedCall::queue_collective() const {
  const std::byte* send = device_.get() + send_at_;
  std::byte* recv = device_.get() + recv_at_;
  const auto [count, kind, type, operation, in_place, root, seed, wire, names_wire] = spec_;
  const auto dtype = static_cast<int>(type);
  const int op = names_wire ? client::op_on_wire(operation, wire) : static_cast<allsum_op>(operation);
  switch (kind) {
    case Kind::kReduceScatter:
      return allsum_cuda_reduce_scatter(send, recv, count, dtype, op, owner_.comm, stream_);
    case Kind::kAllGather:
      return allsum_cuda_allgather(send, recv, count, dtype, owner_.comm, stream_);
    case Kind::kBroadcast:
      return allsum_cuda_broadcast(owner_.rank == root ? send : nullptr, recv, count, dtype, root,
                                   owner_.comm, stream_);
    case Kind::kReduce:
      return allsum_cuda_reduce(send, owner_.rank == root ? recv : nullptr, count, dtype, op, root,
                                owner_.comm, stream_);
    default:
      return allsum_cuda_allreduce(send, recv, count, dtype, op, owner_.comm, stream_);
  }
}

Bytes CheckedCall::wanted() const {
  if (spec_.kind == Kind::kBroadcast) return input_of(spec_.root);
  if (spec_.kind == Kind::kReduce && owner_.rank != spec_.root) return {};
  std::vector<Bytes> inputs;
  Bytes gathered;
  for (int rank = 0; rank < owner_.world_size; ++rank) {
    const Bytes input = input_of(rank);
    const auto mine = input.begin() + static_cast<ptrdiff_t>(
                                          spec_.kind == Kind::kReduceScatter ? recv_bytes_ * owner_.rank : 0);
    if (reduces(spec_.kind)) {
      inputs.emplace_back(mine, mine + static_cast<ptrdiff_t>(recv_bytes_));
    } else {
      gathered.insert(gathered.end(), input.begin(), input.end());
    }
  }
  if (!reduces(spec_.kind)) return gathered;
  if (spec_.wire == proto::Wire::kExact) return reference::fold(spec_.dtype, spec_.op, inputs);
  std::vector<std::string> nodes(inputs.size());
  for (size_t rank = 0; rank < nodes.size(); ++rank)
    nodes[rank] = cat(rank / owner_.counters().gpus_per_node);
  return reference::fold_by_hosts(spec_.dtype, spec_.op, inputs, nodes, spec_.wire);
}

void CheckedCall::verify() const {
  ok(cudaStreamSynchronize(stream_));
  Bytes after = before_;
  copy_bytes(wanted(), after.data() + recv_at_);
  const std::string difference = reference::difference(spec_.dtype, {host_.get(), after.size()}, after);
  expect(difference.empty(),
         cat("the exact ", name_of(spec_.kind), " (", name_of(spec_.op), ") of ", spec_.count, " ",
             name_of(spec_.dtype), spec_.in_place ? " in place" : "", ": ", difference));
}

void GpuRank::check_calls(const std::vector<CallSpec>& specs) const {
  std::deque<CheckedCall> calls;
  for (const CallSpec& spec : specs) calls.emplace_back(spec, *this, calls.size() % streams.size());
  for (CheckedCall& call : calls) ok(call.queue());
  ok(cudaStreamSynchronize(streams[1]));
  finish();
  for (const CheckedCall& call : calls) call.verify();
}

std::string GpuRank::change() const {
  allsum_change change{sizeof change};
  std::array<int, 16> gone{};
  ok(allsum_cuda_comm_change(comm, &change, gone.data(), gone.size()));
  std::string list;
  for (int i = 0; i < change.gone_count; ++i) list += cat(i > 0 ? " " : "", gone.at(i));
  return cat("generation ", change.generation, ", gone [", list, "], joined ", change.joined, ", last call ",
             change.last_call);
}

std::vector<CallSpec> allreduce_specs(size_t slice_bytes, size_t slots, int gpus) {
  const size_t slice = slice_bytes / sizeof(float) * gpus;
  std::vector<CallSpec> specs;
  for (const size_t count :
       {size_t{0}, size_t{1}, size_t{7}, slice - 1, slice, slice + 1, (2 * slots + 1) * slice + 37}) {
    for (const bool in_place : {false, true}) {
      const Op op = specs.size() % 4 == 1 || specs.size() % 4 == 2 ? Op::kAvg : Op::kSum;
      specs.push_back({.count = count, .op = op, .in_place = in_place, .seed = specs.size()});
    }
  }
  specs.push_back({.count = slice + 3, .dtype = Dtype::kInt32, .op = Op::kAvg});
  return specs;
}

std::vector<CallSpec> narrow_wire_specs(size_t slice_bytes, int world_size) {
  std::vector<CallSpec> specs;
  for (const Kind kind : {Kind::kAllReduce, Kind::kReduceScatter, Kind::kReduce}) {
    for (const Dtype dtype : {Dtype::kFloat32, Dtype::kBfloat16}) {
      specs.push_back({slice_bytes + 109, kind, dtype, dtype == Dtype::kFloat32 ? Op::kSum : Op::kAvg,
                       specs.size() % 3 == 0, world_size - 1, specs.size(), proto::Wire::kInt8, true});
    }
  }
  specs.push_back({.count = 1001, .wire = proto::Wire::kBf16, .names_wire = true});
  return specs;
}

std::vector<CallSpec> other_collective_specs(size_t slice_bytes, int world_size) {
  std::vector<CallSpec> specs;
  for (const Kind kind : {Kind::kReduceScatter, Kind::kAllGather, Kind::kBroadcast, Kind::kReduce}) {
    for (const bool in_place : {false, true}) {
      const int root = in_place ? world_size / 2 : world_size - 1;
      specs.push_back({slice_bytes / 4 * 3 + 5, kind, Dtype::kFloat32, in_place ? Op::kAvg : Op::kSum,
                       in_place, root, specs.size()});
      specs.push_back({in_place ? 3U : 0U, kind, Dtype::kInt64, Op::kAvg, in_place, 0, specs.size()});
    }
  }
  return specs;
}

}  // namespace allsum::test
