// What `allsum status` says of a job, or of one of its groups. All ranks here are global ones.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/cli/status/gain.hpp"
#include "proto/snapshot.hpp"

namespace allsum::cli {

// One communicator, merged from all reducers. It names an open call only once that has waited for a second.
struct GroupSummary : proto::JobSnapshot {
  std::vector<double> recent_shares;  // by rank: the share of the recent time that the others waited for it
  size_t joiners = 0;                 // processes that wait to join it
  double bytes_per_second = 0;
  double calls_per_second = 0;
};

struct Findings {
  struct Rank {
    std::string host;  // empty unless it is connected
    double waited_seconds = 0;
    double recent_share = 0;
  };
  struct NonFinite {
    std::string group;
    uint64_t call = 0;
    std::vector<int> ranks;
    bool has_overflowed = false;
  };
  struct OpenCall {
    std::string group;
    uint64_t call = 0;
    std::string text;
    uint64_t ms = 0;
    std::vector<int> ranks;
  };

  std::string name;
  bool has_started = false;
  size_t world_size = 0;
  std::map<int, Rank> ranks;
  uint16_t pool_size = 0;
  uint16_t reducers_in_use = 0;
  uint64_t calls = 0;  // these two of the busiest group
  double calls_per_second = 0;
  double bytes_per_second = 0;
  uint64_t recent_ms = 0;
  std::optional<int> straggler;
  std::optional<OpenCall> open_call;
  std::optional<NonFinite> first_non_finite;
  std::optional<NonFinite> latest_non_finite;
  std::vector<int> absent, closed, silent, departed;
  uint32_t generation = 0;
  size_t joiners = 0;
  std::string open_as;
  bool is_joiner = false;

  const char* phase() const { return !has_started ? "forming" : open_call ? "waiting" : "running"; }
};

// `groups` are at least one, all of one launch.
Findings find_in(std::string name, std::span<const GroupSummary* const> groups);
// From the groups' processes, each counted once.
std::optional<Gain> gain_of(std::span<const GroupSummary* const> groups);

}  // namespace allsum::cli
