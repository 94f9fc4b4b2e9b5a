// Replaces nominal link rates and latency with what a run of allsum bench measured.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace allsum::cli {

struct BenchResults {
  struct AllReduceTime {
    double bytes;  // what one rank sent
    double seconds;
  };
  std::string file;  // for messages
  int workers = 0;   // in each job
  int jobs = 1;
  int machines = 1;  // that ran the workers
  int reducers = 0;
  bool pool_is_local = false;
  bool generator_was_limit = false;
  std::optional<double> reducer_alone_gbps;  // payload, the mean of the reducers that were probed
  std::vector<AllReduceTime> calls;          // all-reduces, by rising size

  // The payload rate, in each direction, on one machine's link.
  double machine_gbps(const AllReduceTime& call) const {
    return call.bytes * 8e-9 / call.seconds * workers * jobs / machines;
  }
};

// A rate of 0 is unknown.
struct LinkSpeeds {
  double worker_gbps = 0;
  double reducer_gbps = 0;
  double latency = 0;
};

// Returns `nominal` with the measured figures put in. Adds to `notes` what changed and how far to trust it.
LinkSpeeds calibrate(LinkSpeeds nominal, const BenchResults& measured, std::vector<std::string>& notes);

}  // namespace allsum::cli
