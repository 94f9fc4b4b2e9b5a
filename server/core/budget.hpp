#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>

#include "proto/messages.hpp"
#include "server/core/lane.hpp"

namespace allsum::server {

// A connection's share of memory beyond its lane buffer: the touched part of a fiber's stack, messages, TLS
// state.
inline constexpr uint64_t kConnectionBytes = 32 << 10;
inline constexpr uint64_t kTlsBytes = 80 << 10;

struct Limits {
  uint64_t memory = 0;    // what --memory says
  uint64_t overhead = 0;  // the part of it that no job can have
  size_t connections = 0;
  size_t jobs = 0;
  size_t lanes = 0;  // for one job
};

class JobStats;

struct Grant {
  LaneShape shape;
  size_t lanes = 0;
  uint64_t memory = 0;
  size_t connections = 0;
  bool covers_tls = false;
  std::shared_ptr<JobStats> job_stats;  // where the job's lanes note what they see, in every view
};

// Sets aside all that a job can ever need when it first shows up, so that no job waits on another's memory.
class Budget {
 public:
  explicit Budget(const Limits& limits) : limits_(limits) {}

  // A grant, or why there is none.
  std::variant<Grant, std::string> reserve(const proto::Join& job, bool encrypted);
  // Adds TLS to a grant whose first rank had none, since each rank chooses for itself. Empty, or why it
  // cannot.
  std::string cover_tls(Grant& grant);
  void release(const Grant& grant);

  const Limits& limits() const { return limits_; }
  uint64_t reserved_memory() const { return memory_; }

 private:
  uint64_t free_memory() const { return limits_.memory - limits_.overhead - memory_; }
  std::string lack_of_memory(const Grant& grant, uint64_t bytes, const char* what) const;

  Limits limits_;
  uint64_t memory_ = 0;
  size_t connections_ = 0;
  size_t jobs_ = 0;
};

}  // namespace allsum::server
