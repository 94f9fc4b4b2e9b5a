#include "client/lib/core/tuning.hpp"

#include <algorithm>
#include <utility>

namespace allsum::client {
namespace {

using proto::Schedule;

// The capacity at which the spare reducers alone fill the workers' links; 0 if the pool is not of both kinds.
uint16_t enough_capacity(const CallQueue::Path& path, const proto::Weights& weights) {
  size_t spare = 0;
  for (const Schedule::Target& reducer : path.pool) spare += reducer.colocated ? 0 : weights[reducer.slot];
  if (spare == 0 || std::ranges::none_of(path.pool, &Schedule::Target::colocated)) return 0;
  const size_t links = path.worker_hosts * proto::kFullWeight * proto::kLinkCapacity;
  return static_cast<uint16_t>(std::min<size_t>((links + spare - 1) / spare, UINT16_MAX));
}

}  // namespace

uint16_t shares_for(const proto::View& view, const ReducerPeers& peers, size_t world_size) {
  const auto dedicated = static_cast<size_t>(std::ranges::count_if(
      peers, [&](const ReducerPeer& peer) { return !peer.is_own() && view.uses(peer.id); }));
  return static_cast<uint16_t>(dedicated >= world_size ? dedicated : view.in_use());
}

Tuning::Tuning(const CoreSettings& settings, CallQueue& call_queue, const ReducerPeers& peers, ControlIo& io)
    : settings_(settings),
      call_queue_(call_queue),
      peers_(peers),
      io_(io),
      weight_tuner_([&peers](size_t slot) { return peers[slot].name; },
                    [&io](LogLevel level, const std::string& line) { io.log(level, line); }) {}

void Tuning::on_pool_changed(Time now) {
  weight_tuner_.on_pool_changed(peers_.size());
  capacity_tuner_.restart(now);
  publish_balance();
}

void Tuning::set_pool_share(double share, const CallQueue::Path& path, Time now) {
  const uint16_t enough = enough_capacity(path, weight_tuner_.weights());
  if (settings_.rank != 0 || !settings_.balances || enough == 0) return;
  capacity_tuner_.settle_on(static_cast<uint16_t>(std::max(share * enough, 1.0)), now);
  publish_balance();
}

void Tuning::publish_balance() {
  uint16_t capacity = capacity_tuner_.capacity();
  if (follows_rail_zero()) {
    if (const uint16_t shared = *settings_.rail->capacity; shared > 0) capacity = shared;
    // A trial of weights would take the effect of rail 0's for its own.
    if (std::exchange(followed_capacity_, capacity) != capacity) weight_tuner_.on_pool_changed(peers_.size());
  } else if (settings_.rail) {
    *settings_.rail->capacity = capacity;
  }
  call_queue_.set_balance({weight_tuner_.weights(), capacity});
}

proto::View Tuning::tune(const proto::View& view, const CallQueue::Path& path, Time now) {
  if (std::optional<RateSample> sample = call_queue_.take_sample()) {
    sample->reducers.resize(weight_tuner_.weights().size());
    balance(*sample, path, now);
    // Only the first sample may shrink the chunks, so that a rate that swings does not keep changing the
    // view.
    const size_t least_chunk_bytes = wanted_ ? wanted_->chunk_bytes : settings_.least_chunk_bytes;
    wanted_ = size_for_rate(settings_, *sample, call_queue_.needed_window_bytes(), least_chunk_bytes);
    const bool were_lanes_granted =
        std::ranges::max(path.pool, {}, &Schedule::Target::lanes).lanes >= view.lanes;
    wanted_->lanes = io_.claim_lanes(view.lanes, were_lanes_granted ? wanted_->lanes : view.lanes);
  }
  publish_balance();
  return resized(view);
}

// Only one tuner makes a trial at a time, or each would take the other's effect for its own.
void Tuning::balance(const RateSample& sample, const CallQueue::Path& path, Time now) {
  // Reducers that all share this host's processors differ only by chance.
  const auto is_here = [this](const Schedule::Target& reducer) { return peers_[reducer.slot].colocated; };
  if (!settings_.balances || std::ranges::all_of(path.pool, is_here)) return;
  const proto::Weights before = weight_tuner_.weights();
  if (!capacity_tuner_.is_on_trial()) weight_tuner_.on_sample(sample, now);
  const uint16_t enough = enough_capacity(path, before);
  if (weight_tuner_.is_steady() && weight_tuner_.weights() == before && enough > 0 && !follows_rail_zero()) {
    capacity_tuner_.on_sample(sample.rate(), enough, now);
  } else {
    capacity_tuner_.restart(now);
  }
}

// A new view needs every rank, and one that has finished its last call may already have exited. So it starts
// only once a further call is posted, which is held back until then.
proto::View Tuning::resized(const proto::View& view) {
  const Sizes sizes = wanted_.value_or(Sizes{view.resize.chunk_bytes, view.lanes, view.window});
  proto::View next = view.merged(
      {.lanes = static_cast<uint16_t>(sizes.lanes), .window = static_cast<uint32_t>(sizes.window)});
  // Cuts for more reducers than there are do little harm, so a failover needs no second view.
  const uint16_t shares = std::max(view.resize.shares, shares_for(view, peers_, settings_.world_size));
  const bool resizes = sizes.chunk_bytes != view.resize.chunk_bytes || shares != view.resize.shares;
  call_queue_.hold_later_calls(resizes || next != view);
  const CallQueue::Progress progress = call_queue_.progress();
  if (resizes)
    next.resize = {view.resize.count + 1, progress.calls_begun + 1, static_cast<uint32_t>(sizes.chunk_bytes),
                   shares};
  return progress.has_backlog ? next : view;
}

}  // namespace allsum::client
