// How the ranks talk while a communicator is being made.
#pragma once

#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "client/cuda/settings.hpp"

namespace allsum::cuda {

class Meeting {
 public:
  explicit Meeting(int world_size) : world_size_(static_cast<size_t>(world_size)) {}
  Meeting(const Meeting&) = delete;
  Meeting& operator=(const Meeting&) = delete;
  // A rank that leaves early makes the others' next exchange fail.
  virtual ~Meeting() = default;

  // Every rank's record, in rank order.
  template <class Record>
    requires std::has_unique_object_representations_v<Record>
  std::vector<Record> exchange(const Record& mine) {
    std::vector<Record> all(world_size_, mine);
    gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

 private:
  virtual void gather(std::span<const std::byte> mine, std::span<std::byte> all) = 0;

  size_t world_size_;
};

// Through the pool. Without one, on a socket that only this machine can reach.
std::unique_ptr<Meeting> open_meeting(const Settings& settings);

}  // namespace allsum::cuda
