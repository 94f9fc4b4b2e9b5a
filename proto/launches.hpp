// To a reducer each communicator is a job. Users know a launch, whose communicators are its groups, and its
// global ranks.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "proto/snapshot.hpp"

namespace allsum::proto {

using Groups = std::span<const JobSnapshot* const>;

// In ascending order, without those whose number is not known.
std::vector<int> global_ranks(const JobSnapshot& group, const Ranks& ranks);

// Where NaN or Inf came from, before it spread to other groups.
struct Origin {
  const JobSnapshot* group;
  std::string group_name;  // of the communicator that counts `event.call`
  NonFiniteEvent event;
  std::vector<int> ranks;  // global
};
std::optional<Origin> first_origin(Groups groups);
std::optional<Origin> latest_origin(Groups groups);

}  // namespace allsum::proto
