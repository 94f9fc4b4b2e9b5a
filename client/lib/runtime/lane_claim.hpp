#pragma once

#include <algorithm>
#include <cstddef>

#include "common/config/machine.hpp"
#include "common/config/per_process.hpp"

namespace allsum::client {

// One communicator's part of the descriptors that its process spends on lanes beyond each reducer's first.
// Those only add speed, so together they take at most a quarter of the soft limit.
class LaneClaim {
 public:
  LaneClaim() = default;
  LaneClaim(const LaneClaim&) = delete;
  LaneClaim& operator=(const LaneClaim&) = delete;
  ~LaneClaim() { *claimed.lock() -= own_; }

  // See ControlIo::claim_lanes.
  size_t raise(size_t reducers, size_t least, size_t wanted) {
    const size_t budget = config::descriptor_limit() / 4;
    const auto total = claimed.lock();
    *total -= own_;
    const size_t affordable = 1 + (budget - std::min(budget, *total)) / reducers;
    lanes_ = std::max({lanes_, least, std::min(wanted, affordable)});
    *total += own_ = reducers * (lanes_ - 1);
    return lanes_;
  }

 private:
  static constinit inline config::PerProcess<size_t> claimed;

  size_t own_ = 0;
  size_t lanes_ = 1;
};

}  // namespace allsum::client
