#include "client/nccl/collnet/advice.hpp"

#include <utility>

#include "client/nccl/collnet/causes.hpp"
#include "client/nccl/collnet/channels.hpp"
#include "common/base/divide_up.hpp"
#include "common/host/run_socket.hpp"

namespace allsum::nccl {
namespace {

// NCCL pads a call to a whole chunk on each of its channels, and no chunk is smaller than this.
constexpr size_t kLeastChunkBytes = 32 << 10;
// An eighth of a channel's buffer. NCCL lowers it if that is smaller.
constexpr size_t kMostChunkBytes = 512 << 10;
constexpr size_t kChunkGrain = 512;
constexpr size_t kChunksInFlight = 8;
// Up to this size NCCL takes no more than kPlainChannels anyway.
constexpr size_t kTinyBytes = 8 << 10;
constexpr size_t kMostRememberedTotals = 1024;

}  // namespace

Adviser::Adviser(const PoolSettings& pool, size_t ranks, size_t nodes)
    : is_active_(pool.has_pool && pool.tuning.algo == AlgoChoice::kUnset),
      tuning_(pool.tuning),
      gpus_on_node_(divide_up(ranks, nodes)),
      // CollNet gives a node of several GPUs half as many again.
      most_channels_(std::max<size_t>(kPlainChannels * 3 / 2, tuning_.least_channels)),
      misses_group_(check_communicator(pool, ranks, nodes)) {}

bool Adviser::is_each_long(const Calls& calls) const {
  if (calls.per_channel <= 1 || tuning_.least_bytes == 0) return calls.bytes >= tuning_.least_bytes;
  // NCCL sends a group's calls through CollNet one after another, each padded for the channels of their
  // total.
  const size_t each = calls.bytes / (calls.per_channel * most_channels_);
  return each >= std::max<size_t>(tuning_.least_bytes, 2 * kLeastChunkBytes * most_channels_);
}

Route Adviser::route(const Calls& calls) {
  if (!calls.are_allreduces) return Route::kNcclsChoice;
  const bool are_long = is_each_long(calls);
  if (!calls.has_collnet) {
    if (are_long && std::exchange(misses_group_, false)) warn_of_missing_group();
    return Route::kNcclsChoice;
  }
  has_seen_collnet_ = true;
  // This rank may have an `allsum run` to itself, and leave the sending to another.
  if (are_long) host::report_pool_use();
  return !is_active_ ? Route::kNcclsChoice : are_long ? Route::kReducers : Route::kNotReducers;
}

// The added channels serve only the reducers. Ranks that differed here would get wrong data, so it waits for
// CollNet, which shows that the nodes have the same settings and that one card limits them. With NVLS, NCCL
// counts its channels apart.
int Adviser::channels(const Calls& calls) const {
  const bool has_added = is_active_ && tuning_.least_channels == kRaisedChannels;
  return has_added && has_seen_collnet_ && !calls.has_nvls && calls.bytes > kTinyBytes ? kPlainChannels : 0;
}

size_t Adviser::chunk_bytes(size_t bytes, size_t channels, size_t plain) const {
  if (!is_active_ || bytes == 0) return plain;
  // A chunk passes through the node's GPUs one by one, so a longer chain needs more of them to fill it.
  const size_t share = divide_up(bytes, channels);
  const size_t largest =
      std::max(plain, std::min(share / std::max(kChunksInFlight, 4 * gpus_on_node_), kMostChunkBytes));
  // Equal chunks leave almost nothing to pad.
  return divide_up(share, divide_up(share, largest) * kChunkGrain) * kChunkGrain;
}

size_t Adviser::recall_per_channel(size_t bytes) {
  if (bytes == 0) return 1;
  if (bytes > total_.unseen_bytes) {
    const auto known = calls_by_total_.find(bytes);
    total_ = {bytes, bytes, 0, known == calls_by_total_.end() ? 1 : divide_up(known->second, most_channels_)};
    return total_.per_channel;
  }
  ++total_.calls;
  total_.unseen_bytes -= bytes;
  if (total_.unseen_bytes == 0) {
    calls_by_total_.erase(total_.bytes);
    if (calls_by_total_.size() == kMostRememberedTotals) calls_by_total_.clear();
    if (total_.calls > 1) calls_by_total_[total_.bytes] = total_.calls;
  }
  return total_.per_channel;
}

}  // namespace allsum::nccl
