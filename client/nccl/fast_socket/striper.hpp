// Divides a message among a connection's TCP flows, one for each data socket, so that all should finish
// together. It does no I/O and reads no clock.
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

  // The shares add up to `bytes`, and all but the last are whole lines (see kLineBytes). A flow that is too
  // far behind, or whose stripe would be too small, gets none. Only the first `most_flows` are used.
  Shares split(size_t bytes, Clock::time_point now, size_t most_flows = kMaxDataSockets) const;
  void assign(const Shares& shares, Clock::time_point now);
  // The receipts for a flow's oldest `stripes` have come.
  void delivered(size_t index, size_t stripes, Clock::time_point now);
  // In bytes a second; 0 before any has delivered.
  double fastest_measured() const;

 private:
  struct Flow {
    std::deque<size_t> stripes;  // the sizes of those in flight
    Clock::time_point since;     // when it started on its oldest stripe, or fell idle
    double rate = 0;             // bytes a second; 0 until it has delivered something
    bool rate_is_stale = true;
  };

  static double backlog_seconds(const Flow& flow, double rate, Clock::time_point now);
  static bool is_due_for_probe(const Flow& flow, Clock::time_point now);
  double fastest() const;

  std::vector<Flow> flows_;
};

}  // namespace allsum::nccl
