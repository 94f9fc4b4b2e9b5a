// A whole job inside the test's process, a thread for each rank.
#pragma once

#include <unistd.h>

#include <allsum/allsum.hpp>
#include <atomic>
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <vector>

namespace allsum::test {

inline std::string unique_job() {
  static std::atomic<int> count = 0;
  return "test-" + std::to_string(getpid()) + "-" + std::to_string(count++);
}

struct Outcome {
  allsum_status status = ALLSUM_OK;
  std::string error;
};

// Runs body(rank) for all ranks at once. Catch2's assertions are not thread-safe, so `body` must have none.
inline std::vector<Outcome> on_each_rank(int ranks, const std::function<void(int)>& body) {
  std::vector<std::future<Outcome>> running(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    running[rank] = std::async(std::launch::async, [&body, rank]() -> Outcome {
      try {
        body(rank);
        return {};
      } catch (const Error& error) {
        return {error.status(), error.what()};
      }
    });
  }
  std::vector<Outcome> outcomes(ranks);
  for (int rank = 0; rank < ranks; ++rank) outcomes[rank] = running[rank].get();
  return outcomes;
}

// The strings must outlive the options.
inline Options options_for(const std::string& servers, const std::string& job, int rank, int world_size) {
  Options options;
  options.servers = servers.c_str();
  options.job = job.c_str();
  options.rank = rank;
  options.world_size = world_size;
  options.timeout_seconds = 60;
  return options;
}

class Ranks {
 public:
  Ranks(const std::string& servers, int size, const std::function<void(Options&)>& adjust = {},
        const std::string& job = unique_job())
      : comms_(size) {
    throw_first(on_each_rank(size, [&](int rank) {
      Options options = options_for(servers, job, rank, size);
      if (adjust) adjust(options);
      comms_[rank].emplace(options);
    }));
  }

  int size() const { return static_cast<int>(comms_.size()); }
  Communicator& operator[](int rank) { return *comms_[rank]; }
  void destroy(int rank) { comms_[rank].reset(); }

  std::vector<Outcome> attempt(const std::function<void(Communicator&, int)>& body) {
    return on_each_rank(size(), [&](int rank) {
      if (comms_[rank]) body(*comms_[rank], rank);
    });
  }
  void run(const std::function<void(Communicator&, int)>& body) { throw_first(attempt(body)); }

 private:
  static void throw_first(const std::vector<Outcome>& outcomes) {
    for (const Outcome& outcome : outcomes) {
      if (outcome.status != ALLSUM_OK) throw Error(outcome.status, outcome.error.c_str());
    }
  }

  std::vector<std::optional<Communicator>> comms_;
};

}  // namespace allsum::test
