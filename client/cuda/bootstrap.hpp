// The all-gather by which ranks exchange small values while a communicator is being created.
#pragma once

#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "client/cuda/settings.hpp"

namespace allsum::cuda {

class Bootstrap {
 public:
  Bootstrap() = default;
  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;
  // A rank that leaves early makes the others' next exchange fail.
  virtual ~Bootstrap() = default;

  // Returns every rank's value, in rank order.
  template <class Value>
    requires std::has_unique_object_representations_v<Value>
  std::vector<Value> exchange(const Value& mine) {
    std::vector<Value> all(world_size(), mine);
    gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

  virtual int world_size() const = 0;

 private:
  virtual void gather(std::span<const std::byte> mine, std::span<std::byte> all) = 0;
};

// Through a Unix socket, for a job with no pool. Others use their World.
std::unique_ptr<Bootstrap> open_local_bootstrap(const CudaSettings& settings);

}  // namespace allsum::cuda
