#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "client/cli/status/gain.hpp"
#include "common/base/time.hpp"

namespace allsum::cli {

// Adds up what the processes under one `allsum run` report. Those of one attempt share the host's link at the
// same time, while those of a restart come after them.
class RunUsage {
 public:
  void hear(uint64_t process, const proto::Usage& total, Time now) {
    const Time began = now - std::chrono::microseconds(total.moving_us + total.late_us);
    Process& known = processes_.try_emplace(process, Process{began}).first->second;
    known = {known.began, now, total};
  }

  proto::Usage total() const {
    std::multimap<Time, const Process*> in_order;
    for (const auto& [id, process] : processes_) in_order.emplace(process.began, &process);
    proto::Usage sum;
    std::vector<proto::Usage> together;
    Time until = Time::min();
    for (const auto& [began, process] : in_order) {
      if (began > until) sum.add(usage_of_host(std::exchange(together, {})));
      together.push_back(process->usage);
      until = std::max(until, process->heard);
    }
    sum.add(usage_of_host(together));
    return sum;
  }

 private:
  struct Process {
    Time began;
    Time heard{};
    proto::Usage usage;
  };

  std::map<uint64_t, Process> processes_;
};

}  // namespace allsum::cli
