// Which of the jobs that reducers hold are shown to users. A reducer holds each generation of a job as a job
// of its own: two while the ranks change, and an old one for as long as a stopped rank stays connected.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "proto/messages.hpp"

namespace allsum::proto {

// The same in all generations. It is the job's name, without the random part of a rail's.
std::string lasting_name(const JobState& job);

// Whether it carries the data of another job, whose ranks combine on their hosts.
bool is_rail(const JobState& job);
// For a rail, that job's name.
std::string name_without_rail(const JobState& job);

// For each of `jobs`, whether another of them stands for it: a later generation that has started, an earlier
// one while it forms, or the job that it waits to join.
std::vector<bool> find_hidden(std::span<const JobState> jobs);

// How many processes among `jobs` wait to join `job`.
size_t count_joiners(const JobState& job, std::span<const JobState> jobs);

}  // namespace allsum::proto
