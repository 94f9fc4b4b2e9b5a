#include "common/host/host_map.hpp"

#include <algorithm>
#include <map>

namespace allsum::host {

HostMap::HostMap(std::span<const uint64_t> ids) {
  std::map<uint64_t, size_t> host_of_id;
  for (const uint64_t id : ids) {
    const size_t host = host_of_id.try_emplace(id, members_.size()).first->second;
    if (host == members_.size()) members_.emplace_back();
    members_[host].push_back(world_size());
    positions_.push_back({static_cast<int>(host), static_cast<int>(members_[host].size() - 1)});
  }
}

size_t HostMap::most_ranks_on_a_host() const {
  return std::ranges::max_element(members_, {}, &std::vector<int>::size)->size();
}

std::vector<int> HostMap::rail(size_t index) const {
  std::vector<int> ranks;
  ranks.reserve(members_.size());
  for (const std::vector<int>& members : members_) ranks.push_back(members[index % members.size()]);
  return ranks;
}

}  // namespace allsum::host
