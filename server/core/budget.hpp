#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

#include "proto/messages.hpp"
#include "server/core/lane.hpp"

namespace allsum::server {

// A connection's memory besides its lane buffer: the touched part of a fiber's stack, and its messages. An
// encrypted one needs room for the records that it holds back too.
inline constexpr uint64_t kConnectionBytes = 32 << 10;
inline constexpr uint64_t kTlsBytes = 208 << 10;

struct Limits {
  uint64_t memory = 0;    // what --memory says
  uint64_t overhead = 0;  // the part of it that no job can have
  size_t connections = 0;
  size_t jobs = 0;
  size_t lanes = 0;  // for one job
};

// What is reserved for one job.
struct Grant {
  LaneShape shape;
  size_t lanes = 0;
  uint64_t memory = 0;
  size_t connections = 0;
  bool covers_tls = false;
};

// Admission control. It reserves all that a job needs to run on one lane when the job's first rank joins, so
// that no job waits for another's memory. It belongs to the Registry.
class Budget {
 public:
  explicit Budget(const Limits& limits) : limits_(limits) {}

  // A grant, or why there is none.
  std::variant<Grant, std::string> reserve(const proto::Join& job, bool encrypted);
  // Adds lanes, up to `lanes` in all, as far as there is room to spare.
  void widen(Grant& grant, size_t lanes);
  // Adds memory for TLS to a grant whose first rank was not encrypted, since each rank chooses for itself.
  // Empty, or why it cannot.
  std::string cover_tls(Grant& grant);
  void release(const Grant& grant);

  const Limits& limits() const { return limits_; }
  uint64_t reserved_memory() const { return memory_; }

 private:
  void take(const Grant& grant);
  uint64_t free_memory() const { return limits_.memory - limits_.overhead - memory_; }
  std::string lack_of_memory(const Grant& grant, uint64_t bytes, const char* what) const;

  Limits limits_;
  uint64_t memory_ = 0;
  size_t connections_ = 0;
  size_t jobs_ = 0;
};

}  // namespace allsum::server
