#pragma once

#include <optional>
#include <span>
#include <vector>

#include "proto/schedule.hpp"

namespace allsum::client {

// The part of a plan that rank 0's tuners choose.
struct Balance {
  proto::Weights weights;  // by slot; a full one where it ends
  uint16_t capacity = proto::kLinkCapacity;
};

// Says which lane takes each chunk of a view, and how far ahead chunks may be dealt, by the plan in force.
//
// Rank 0 announces a new plan in front of some chunk g, and it holds from g + lead on. No rank deals that
// chunk before it has the answer to g, which follows the announcement on the same lane. So all ranks switch
// at one chunk, and none waits for it. It belongs to the CallQueue.
class Dealer {
 public:
  // A view starts with equal weights and the least lead.
  Dealer(std::vector<proto::Schedule::Target> pool, size_t worker_hosts, size_t chunk_bytes, size_t window);

  const proto::Schedule& schedule() const { return schedule_; }
  size_t least_lead() const { return least_lead_; }
  // The first chunk that had the present balance.
  uint64_t balance_since() const { return balance_since_; }

  // Whether `chunk`, the next in order, may be dealt now. It switches to a plan that is due.
  bool may_deal(uint64_t chunk, uint64_t first_unanswered);
  // False if the announcement breaks the protocol.
  bool on_announcement(uint64_t from, std::span<const std::byte> payload, uint64_t next_to_deal);

  // ---- On rank 0 ----

  void want_balance(const Balance& balance);
  bool has_wanted_balance() const { return has_balance_of(wanted_); }
  // The lead follows the most that was wanted lately. A longer one would delay changes of weights.
  void want_lead(size_t chunks, uint64_t next_to_deal);
  // The frame to send in front of `chunk`, if the plan should change. It lasts until `chunk` is answered.
  std::span<const std::byte> announce(uint64_t chunk, uint64_t first_unanswered);
  std::vector<std::byte> take_announcement() && { return std::move(announcement_); }

 private:
  struct NextPlan {
    uint64_t from;
    proto::Plan plan;
  };

  bool has_balance_of(const proto::Plan& plan) const {
    return plan.weights == plan_.weights && plan.capacity == plan_.capacity;
  }

  std::vector<proto::Schedule::Target> pool_;
  size_t worker_hosts_;
  size_t chunk_bytes_;
  size_t window_;
  proto::Schedule schedule_;
  size_t least_lead_;
  proto::Plan plan_;
  uint64_t balance_since_ = 0;
  std::optional<NextPlan> next_;

  proto::Plan wanted_ = plan_;
  size_t recent_peak_ = 0;
  uint64_t peak_until_ = 0;
  std::vector<std::byte> announcement_;
  uint64_t announcement_needed_until_ = 0;
};

}  // namespace allsum::client
