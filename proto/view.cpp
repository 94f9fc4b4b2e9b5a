#include "proto/view.hpp"

#include <algorithm>

namespace allsum::proto {

View View::of(std::span<const ReducerId> reducers) {
  View view;
  for (const ReducerId reducer : reducers) view.entries.push_back({reducer});
  std::ranges::sort(view.entries, {}, &Entry::reducer);
  return view;
}

View::Entry View::entry(ReducerId reducer) const {
  const auto found = std::ranges::lower_bound(entries, reducer, {}, &Entry::reducer);
  return found != entries.end() && found->reducer == reducer ? *found : Entry{reducer, 1};
}

size_t View::in_use() const { return static_cast<size_t>(std::ranges::count_if(entries, &Entry::is_in_use)); }

bool View::has_toggles_of(const View& earlier) const {
  return std::ranges::equal(entries, earlier.entries, {}, &Entry::toggles, &Entry::toggles);
}

bool View::has_quorum(size_t world_size) const {
  const Ranks voters = complement_of(ended, world_size);
  const Ranks here = without(voters, departed);
  return 2 * here.size() > voters.size() ||
         (2 * here.size() == voters.size() && !here.empty() && here.front() == voters.front());
}

uint64_t View::epoch() const {
  uint64_t sum =
      (uint64_t{era} << 40) + lanes + window + resize.count + entries.size() + departed.size() + ended.size();
  for (const Entry& each : entries) sum += uint64_t{each.toggles} + each.retries;
  return sum;
}

View View::toggled(ReducerId reducer) const {
  return merged({.entries = {{reducer, entry(reducer).toggles + 1}}, .era = era});
}

View View::retried(ReducerId reducer) const {
  Entry next = entry(reducer);
  ++next.retries;
  return merged({.entries = {next}, .era = era});
}

View View::merged(const View& other) const {
  View next{other.era > era ? other.entries : entries,
            std::max(lanes, other.lanes),
            std::max(window, other.window),
            std::max(resize, other.resize),
            std::max(era, other.era),
            union_of(departed, other.departed),
            union_of(ended, other.ended)};
  if (era != other.era) return next;
  for (const Entry& theirs : other.entries) {
    auto ours = std::ranges::lower_bound(next.entries, theirs.reducer, {}, &Entry::reducer);
    if (ours == next.entries.end() || ours->reducer != theirs.reducer)
      ours = next.entries.insert(ours, theirs);
    ours->toggles = std::max(ours->toggles, theirs.toggles);
    ours->retries = std::max(ours->retries, theirs.retries);
  }
  return next;
}

View View::compacted() const {
  View next = *this;
  std::erase_if(next.entries, [](const Entry& each) { return !each.is_in_use(); });
  ++next.era;
  return next;
}

}  // namespace allsum::proto
