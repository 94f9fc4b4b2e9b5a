// Shares bytes among lanes so that all of them should finish at the same moment. No I/O and no clock of its
// own.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "client/nccl/settings.hpp"

namespace allsum::nccl {

class Striper {
 public:
  using Shares = std::array<size_t, kMaxDataSockets>;

  explicit Striper(size_t flows) : flows_(flows) {}

  // The shares add up to `bytes`, and all but the last are whole lines. A lane that is too far behind, or
  // would get only a sliver, gets none.
  Shares split(size_t bytes, Clock::time_point now) const;
  void assign(const Shares& shares, Clock::time_point now);
  // The receipts for a lane's oldest pieces have come.
  void delivered(size_t index, size_t stripes, Clock::time_point now);

 private:
  struct Flow {
    std::deque<size_t> stripes;
    Clock::time_point since;  // when it began on its oldest piece, or fell idle
    double rate = 0;          // bytes a second; 0 until it has delivered something
    bool rate_is_stale = true;
  };

  static double backlog_seconds(const Flow& flow, double rate, Clock::time_point now);
  static bool is_due_for_probe(const Flow& flow, Clock::time_point now);
  double fastest() const;

  std::vector<Flow> flows_;
};

}  // namespace allsum::nccl
