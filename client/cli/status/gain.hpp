// What the pool gains a job: the rate of its calls, what set their pace, and how that compares with a ring.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "proto/usage.hpp"

namespace allsum::cli {

struct Gain {
  double bytes_per_second = 0;  // of a host's calls, while any is in flight
  proto::Pace pace{};
  std::string reducer;  // that `pace` means
  bool has_straggler = false;
  // The time of the best ring on the workers' links, over the calls' own. None on one host, or for small
  // calls.
  std::optional<double> over_ring;
  // The links were not full, so a ring would have been faster than `over_ring` takes it to be.
  bool is_upper_bound = false;

  const char* pace_name() const;
};

// A host's processes make their calls at the same time, over one link.
proto::Usage usage_of_host(std::span<const proto::Usage> processes);
// Nothing if no call has used a reducer.
std::optional<Gain> estimate_gain(const proto::Usage& of_hosts);

// One sentence with no full stop.
std::string describe(const Gain& gain);

}  // namespace allsum::cli
