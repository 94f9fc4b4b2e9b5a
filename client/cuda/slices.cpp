#include "client/cuda/slices.hpp"

#include <algorithm>

namespace allsum::cuda {
namespace {

// NCCL's kernels are much slower on shards that are not aligned to this.
constexpr size_t kShardAlignment = 16;

class Slicer {
 public:
  Slicer(const GpuCall& call, const Topology& topology, size_t slice_bytes, const ScratchFor& scratch)
      : call_(call),
        topology_(topology),
        slot_elements_(slice_bytes / size_of(call.dtype)),
        scratch_(scratch) {
    // Nodes have equal sizes, so a mean of their means is right. But integers would be truncated twice.
    if (call.op == Op::kAvg && call.dtype <= Dtype::kUint64) {
      call_.op = Op::kSum;
      divisor_ = topology.world_size();
    }
  }

  std::vector<Slice> run() && {
    if (call_.kind == Kind::kAllReduce) {
      all_reduce();
    } else {
      for (size_t done = 0; done < call_.count; done += slot_elements_)
        rooted(done, std::min(slot_elements_, call_.count - done));
    }
    if (slices_.empty()) slices_.emplace_back();
    return std::move(slices_);
  }

 private:
  CUdeviceptr send(size_t index) const { return call_.send + index * size_of(call_.dtype); }
  CUdeviceptr recv(size_t index) const { return call_.recv + index * size_of(call_.dtype); }
  bool alone() const { return topology_.local_size() == 1; }

  void add(std::vector<GpuCall>& steps, Kind kind, CUdeviceptr from, CUdeviceptr to, size_t count,
           int local_rank = 0) {
    if (!alone()) steps.push_back({kind, from, to, count, call_.dtype, call_.op, local_rank});
  }

  void set_transfer(Kind kind, size_t count, int root_node, CUdeviceptr from, CUdeviceptr to) {
    Slice& slice = slices_.back();
    slice.from = from;
    slice.transfer = {kind, count, call_.op, root_node, to ? divisor_ : 1, call_.wire};
    slice.to = to;
  }

  void all_reduce() {
    const auto local_size = static_cast<size_t>(topology_.local_size());
    // Shards start where the wire's groups do, so the result does not depend on the slices.
    const size_t group = proto::WireFormat{call_.wire, call_.dtype}.group_elements();
    const size_t unit = alone() ? 1 : std::max(group, kShardAlignment / size_of(call_.dtype));
    size_t done = 0;
    while (const size_t shard = std::min(slot_elements_, (call_.count - done) / local_size / unit * unit)) {
      Slice& slice = slices_.emplace_back();
      const CUdeviceptr mine = recv(done + shard * topology_.local_rank());
      add(slice.before, Kind::kReduceScatter, send(done), mine, shard);
      set_transfer(Kind::kAllReduce, shard, 0, alone() ? send(done) : mine, mine);
      add(slice.after, Kind::kAllGather, mine, recv(done), shard);
      done += shard * local_size;
    }
    // The remainder, which does not divide among the GPUs, goes through local rank 0.
    for (; done < call_.count; done += slot_elements_) {
      const size_t rest = std::min(slot_elements_, call_.count - done);
      Slice& slice = slices_.emplace_back();
      add(slice.before, Kind::kReduce, send(done), recv(done), rest);
      if (topology_.local_rank() == 0) set_transfer(Kind::kAllReduce, rest, 0, recv(done), recv(done));
      add(slice.after, Kind::kBroadcast, recv(done), recv(done), rest);
    }
  }

  // A reduce-scatter is a reduce to every rank, and an all-gather a broadcast from every rank. The ranks of
  // one node share a slice, each on its own rail.
  void rooted(size_t done, size_t count) {
    if (has_root(call_.kind)) {
      slices_.emplace_back();
      with_root(call_.root, send(done), recv(done), count);
      return;
    }
    for (int node = 0; node < topology_.nodes(); ++node) {
      slices_.emplace_back();
      for (int local_rank = 0; local_rank < topology_.local_size(); ++local_rank) {
        const int root = topology_.rank_at(node, local_rank);
        const size_t block = call_.count * root + done;
        const bool scatters = call_.kind == Kind::kReduceScatter;
        with_root(root, send(scatters ? block : done), recv(scatters ? done : block), count);
      }
    }
  }

  void with_root(int root, CUdeviceptr in, CUdeviceptr out, size_t count) {
    Slice& slice = slices_.back();
    const auto [node, local_rank] = topology_.position_of(root);
    const bool is_root = root == topology_.rank();
    if (reduces(call_.kind)) {
      const CUdeviceptr partial = alone() ? in : scratch_(slices_.size() - 1);
      add(slice.before, Kind::kReduce, in, partial, count, local_rank);
      if (local_rank == topology_.local_rank())
        set_transfer(Kind::kReduce, count, node, partial, is_root ? out : 0);
    } else {
      const bool has_it = is_root && in == out;
      if (local_rank == topology_.local_rank())
        set_transfer(Kind::kBroadcast, count, node, is_root ? in : 0, has_it ? 0 : out);
      add(slice.after, Kind::kBroadcast, out, out, count, local_rank);
    }
  }

  GpuCall call_;
  const Topology& topology_;
  size_t slot_elements_;
  const ScratchFor& scratch_;
  int divisor_ = 1;
  std::vector<Slice> slices_;
};

}  // namespace

std::vector<Slice> cut_into_slices(const GpuCall& call, const Topology& topology, size_t slice_bytes,
                                   const ScratchFor& scratch) {
  return Slicer(call, topology, slice_bytes, scratch).run();
}

}  // namespace allsum::cuda
