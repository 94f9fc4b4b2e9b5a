#include "proto/current_jobs.hpp"

#include <algorithm>
#include <map>

namespace allsum::proto {
namespace {

// A rail is named JOB/NONCE/rail-N, where JOB is cut to this length.
constexpr size_t kJobInRailsName = 200;

// Gives JOB and "/rail-N", or the whole name and nothing.
std::pair<std::string_view, std::string_view> split_name(const JobState& job) {
  const std::string_view name = job.job;
  const size_t rail = name.rfind("/rail-");
  if (!job.open_as.empty() || rail == std::string_view::npos || rail == 0) return {name, {}};
  return {name.substr(0, std::min(rail, name.rfind('/', rail - 1))), name.substr(rail)};
}

bool has_started(const JobState& job) { return job.job_incarnation != 0; }

bool is_whole(const JobState& job) {
  return job.departed.empty() && job.absent.empty() && job.closed.empty() && job.silent.empty();
}

// Both are generations or rails of jobs with one name.
bool stands_for(const JobState& job, const JobState& other) {
  if (!has_started(job)) return false;
  if (!has_started(other))
    return other.generation > 0 && (job.generation < other.generation || job.job == other.job);
  // A relaunch begins at generation 0 again, beside what is left of the old job.
  if (job.generation > other.generation) return is_whole(job) || !is_whole(other);
  // An attempt at this generation may have been abandoned.
  return job.generation > 0 && job.generation == other.generation && job.job == other.job && is_whole(job) &&
         !is_whole(other);
}

bool waits_to_join(const JobState& party, const JobState& job) {
  return party.is_joiner && !job.is_joiner && party.open_as == job.open_as;
}

}  // namespace

std::string lasting_name(const JobState& job) {
  const auto [name, rail] = split_name(job);
  return std::string(name).append(rail);
}

bool is_rail(const JobState& job) { return !split_name(job).second.empty(); }

std::string name_without_rail(const JobState& job) { return std::string(split_name(job).first); }

std::vector<bool> find_hidden(std::span<const JobState> jobs) {
  const auto family_of = [](const JobState& job) { return split_name(job).first.substr(0, kJobInRailsName); };
  std::map<std::string_view, std::vector<const JobState*>> families;
  for (const JobState& job : jobs) families[family_of(job)].push_back(&job);

  std::vector<bool> hidden;
  for (const JobState& job : jobs) {
    const auto takes_it_in = [&](const JobState& other) { return waits_to_join(job, other); };
    const auto replaces_it = [&](const JobState* other) { return stands_for(*other, job); };
    hidden.push_back(job.is_joiner ? std::ranges::any_of(jobs, takes_it_in)
                                   : std::ranges::any_of(families[family_of(job)], replaces_it));
  }
  return hidden;
}

size_t count_joiners(const JobState& job, std::span<const JobState> jobs) {
  size_t count = 0;
  for (const JobState& party : jobs)
    count += has_started(party) && waits_to_join(party, job) ? party.world_size : 0;
  return count;
}

}  // namespace allsum::proto
