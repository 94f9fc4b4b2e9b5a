#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "proto/time.hpp"

namespace allsum::client {

// How the pool did over a stretch of time in which this rank always had more to send.
struct Reading {
  struct Reducer {
    uint64_t bytes = 0;
    uint64_t timed_chunks = 0;
    proto::Duration waited{};  // for those, from offer to answer, in all
  };

  std::vector<Reducer> reducers;
  proto::Duration time{};
  proto::Duration round_trip{};
};

// Takes readings for the Balancer. The start of a call is left out, since it waits for the latest rank.
class Gauge {
 public:
  void restart(size_t pool_size, size_t width, proto::Duration round_trip);

  void on_answered(size_t reducer, size_t bytes, std::optional<proto::Time> offered_at, proto::Time now);
  // After a batch of answers and the sends that it allowed. `held_back` says that more is waiting to go.
  void end_batch(bool held_back, proto::Time now);

  // Once there is enough to judge by.
  std::optional<Reading> take();

 private:
  Reading reading_;
  uint64_t timed_chunks_ = 0;
  uint64_t enough_chunks_ = 1;
  std::optional<proto::Time> held_back_at_;
  bool is_warm_ = false;
};

}  // namespace allsum::client
