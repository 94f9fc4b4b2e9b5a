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
  explicit LaneClaim(size_t reducers) : reducers_(reducers) {}
  LaneClaim(const LaneClaim&) = delete;
  LaneClaim& operator=(const LaneClaim&) = delete;
  ~LaneClaim() { *claimed.lock() -= reducers_ * (lanes_ - 1); }

  // See ControlIo::claim_lanes.
  size_t raise(size_t least, size_t wanted) {
    const size_t budget = config::descriptor_limit() / 4;
    const auto total = claimed.lock();
    const size_t affordable = lanes_ + (budget - std::min(budget, *total)) / reducers_;
    const size_t lanes = std::max({lanes_, least, std::min(wanted, affordable)});
    *total += reducers_ * (lanes - lanes_);
    return lanes_ = lanes;
  }

 private:
  static constinit inline config::PerProcess<size_t> claimed;

  size_t reducers_;
  size_t lanes_ = 1;
};

}  // namespace allsum::client
