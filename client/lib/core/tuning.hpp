#pragma once

#include <optional>

#include "client/lib/core/call_queue.hpp"
#include "client/lib/core/capacity_tuner.hpp"
#include "client/lib/core/control_io.hpp"
#include "client/lib/core/reducer_peer.hpp"
#include "client/lib/core/sizing.hpp"
#include "client/lib/core/weight_tuner.hpp"

namespace allsum::client {

// How many reducers calls should be cut for. Own reducers count only if the dedicated ones cannot fill the
// links.
uint16_t shares_for(const proto::View& view, const ReducerPeers& peers, size_t world_size);

// Rank 0 alone fits the balance, the cuts, the lanes and the window to the rate. It belongs to Membership.
class Tuning {
 public:
  Tuning(const CoreSettings& settings, CallQueue& call_queue, const ReducerPeers& peers, ControlIo& io);

  // While `view` runs on `path`. Gives the view that should follow it now, which may be the same.
  proto::View tune(const proto::View& view, const CallQueue::Path& path, Time now);
  // A reducer has gone into use or out of it.
  void on_pool_changed(Time now);
  // Takes the spare reducers to carry that part of what the workers' links could. Trials go on from there.
  void set_pool_share(double share, const CallQueue::Path& path, Time now);
  void on_pool_grown() { capacity_tuner_.end_pauses(); }
  void on_new_reducer(size_t slot) { weight_tuner_.forget(slot); }

 private:
  void balance(const RateSample& sample, const CallQueue::Path& path, Time now);
  void publish_balance();
  bool follows_rail_zero() const { return settings_.rail && settings_.rail->index > 0; }
  proto::View resized(const proto::View& view);

  const CoreSettings& settings_;
  CallQueue& call_queue_;
  const ReducerPeers& peers_;
  ControlIo& io_;
  WeightTuner weight_tuner_;
  CapacityTuner capacity_tuner_;
  uint16_t followed_capacity_ = proto::kLinkCapacity;
  std::optional<Sizes> wanted_;
};

}  // namespace allsum::client
