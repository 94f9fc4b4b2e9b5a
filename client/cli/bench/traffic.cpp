#include "client/cli/bench/traffic.hpp"

#include <algorithm>
#include <array>

namespace allsum::cli {
namespace {

struct ReducerName {
  uint64_t id;
  std::array<char, 272> address;
};

auto find_same(auto& reducers, const ReducerTraffic& wanted) {
  return std::ranges::find_if(reducers,
                              [&](const ReducerTraffic& reducer) { return reducer.is_same_as(wanted); });
}

std::vector<ReducerTraffic> list_of_rank_zero(Communicator& all_ranks,
                                              const std::vector<ReducerTraffic>& own) {
  uint64_t count = own.size();
  all_ranks.broadcast(&count, &count, 1, 0);
  std::vector<ReducerName> names(count);
  for (size_t i = 0; i < count && all_ranks.rank() == 0; ++i) {
    names[i].id = own[i].id;
    own[i].address.copy(names[i].address.data(), names[i].address.size() - 1);
  }
  all_ranks.broadcast(names.data(), names.data(), count * sizeof(ReducerName), ALLSUM_UINT8, 0);
  std::vector<ReducerTraffic> reducers;
  reducers.reserve(count);
  for (const ReducerName& name : names) reducers.push_back({.address = name.address.data(), .id = name.id});
  return reducers;
}

}  // namespace

std::vector<ReducerTraffic> sum_traffic(Communicator& all_ranks, const std::vector<ReducerTraffic>& before,
                                        const std::vector<ReducerTraffic>& after) {
  std::vector<ReducerTraffic> reducers = list_of_rank_zero(all_ranks, after);
  std::vector<uint64_t> totals(2 * reducers.size());
  for (const ReducerTraffic& now : after) {
    const auto listed = find_same(reducers, now);
    if (listed == reducers.end()) continue;
    const auto then = find_same(before, now);
    const auto place = static_cast<size_t>(listed - reducers.begin());
    totals[2 * place] += now.sent - (then == before.end() ? 0 : std::min(then->sent, now.sent));
    totals[2 * place + 1] +=
        now.received - (then == before.end() ? 0 : std::min(then->received, now.received));
  }
  all_ranks.allreduce(totals.data(), totals.data(), totals.size());
  for (size_t i = 0; i < reducers.size(); ++i) {
    reducers[i].sent = totals[2 * i];
    reducers[i].received = totals[2 * i + 1];
  }
  return reducers;
}

void add_traffic(std::vector<ReducerTraffic>& total, const std::vector<ReducerTraffic>& more) {
  for (const ReducerTraffic& reducer : more) {
    auto known = find_same(total, reducer);
    if (known == total.end()) known = total.emplace(known);
    *known = {reducer.address, known->sent + reducer.sent, known->received + reducer.received, reducer.id};
  }
}

}  // namespace allsum::cli
