#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace allsum::host {

// Which ranks share a host. Hosts are ordered by their lowest rank, and a host's local ranks by rank.
class HostMap {
 public:
  struct Position {
    int host = 0;
    int local_rank = 0;
  };

  // Takes each rank's host id.
  explicit HostMap(std::span<const uint64_t> ids);

  int world_size() const { return static_cast<int>(positions_.size()); }
  int hosts() const { return static_cast<int>(members_.size()); }
  Position position_of(int rank) const { return positions_[static_cast<size_t>(rank)]; }
  const std::vector<int>& ranks_on(int host) const { return members_[static_cast<size_t>(host)]; }
  size_t most_ranks_on_a_host() const;
  bool has_equal_hosts() const { return most_ranks_on_a_host() * members_.size() == positions_.size(); }
  // One rank of each host, which together form a job on the reducers. On a host with fewer ranks than there
  // are rails, a rank is on several.
  std::vector<int> rail(size_t index) const;

 private:
  std::vector<Position> positions_;
  std::vector<std::vector<int>> members_;
};

}  // namespace allsum::host
