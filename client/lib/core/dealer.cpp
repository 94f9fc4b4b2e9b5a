#include "client/lib/core/dealer.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "proto/codec.hpp"

namespace allsum::client {

Dealer::Dealer(std::vector<proto::Schedule::Target> pool, size_t worker_hosts, size_t chunk_bytes,
               size_t window)
    : pool_(std::move(pool)),
      worker_hosts_(worker_hosts),
      chunk_bytes_(chunk_bytes),
      window_(window),
      schedule_(pool_, worker_hosts, chunk_bytes),
      least_lead_(std::min(window, std::max<size_t>(32, 6 * schedule_.width()))),
      plan_{static_cast<uint32_t>(least_lead_), proto::Weights(pool_.size(), proto::kFullWeight)} {}

bool Dealer::may_deal(uint64_t chunk, uint64_t first_unanswered) {
  if (next_ && next_->from == chunk) {
    if (!has_balance_of(next_->plan)) {
      for (size_t i = 0; i < pool_.size(); ++i) pool_[i].weight = next_->plan.weights[i];
      schedule_ = proto::Schedule(pool_, worker_hosts_, chunk_bytes_, next_->plan.capacity);
      balance_since_ = chunk;
    }
    plan_ = std::exchange(next_, std::nullopt)->plan;
  }
  return chunk < first_unanswered + plan_.lead;
}

bool Dealer::on_announcement(uint64_t from, std::span<const std::byte> payload, uint64_t next_to_deal) {
  std::optional<proto::Plan> plan = proto::decode_plan(payload);
  if (!plan || next_ || from < next_to_deal || plan->weights.size() != pool_.size() || plan->lead == 0 ||
      plan->lead > window_ || plan->capacity == 0) {
    return false;
  }
  next_ = {from, std::move(*plan)};
  return true;
}

void Dealer::want_balance(const Balance& balance) {
  for (size_t place = 0; place < pool_.size(); ++place) {
    const size_t slot = pool_[place].slot;
    wanted_.weights[place] = slot < balance.weights.size() ? balance.weights[slot] : proto::kFullWeight;
  }
  wanted_.capacity = balance.capacity;
}

void Dealer::want_lead(size_t chunks, uint64_t next_to_deal) {
  const size_t lead = std::clamp(std::bit_ceil(chunks), least_lead_, window_);
  recent_peak_ = std::max(recent_peak_, lead);
  if (lead <= wanted_.lead && next_to_deal < peak_until_) return;
  wanted_.lead = static_cast<uint32_t>(std::exchange(recent_peak_, 0));
  peak_until_ = next_to_deal + wanted_.lead;
}

std::span<const std::byte> Dealer::announce(uint64_t chunk, uint64_t first_unanswered) {
  if (next_ || first_unanswered < announcement_needed_until_ || wanted_ == plan_) return {};
  next_ = {chunk + plan_.lead, wanted_};
  announcement_ = proto::plan_frame(next_->from, next_->plan);
  announcement_needed_until_ = chunk + 1;
  return announcement_;
}

}  // namespace allsum::client
