// One rank's end of a group of GPUs that exchange bytes through shared memory, in one process or several.
#pragma once

#include <atomic>
#include <functional>
#include <span>
#include <string>

#include "tests/cuda/fake_cuda/device.hpp"

namespace allsum::fake_cuda {

class Clique {
 public:
  Clique(std::string name, int size, int rank, const Device& device);
  Clique(const Clique&) = delete;
  Clique& operator=(const Clique&) = delete;
  ~Clique();

  const std::string& name() const { return name_; }
  int size() const { return size_; }
  int rank() const { return rank_; }
  bool all_joined() const;

  // An all-gather: calls `read` with every rank's bytes, a piece at a time. `mine` may be null.
  using Reader = std::function<void(std::span<const std::byte* const> by_rank, size_t offset, size_t bytes)>;
  void share(const std::byte* mine, size_t bytes, const Reader& read);

  // Like an aborted NCCL kernel, this rank stops waiting but still signals, so its peers may get garbage.
  void abort() { aborted_ = true; }

 private:
  struct Shared;
  void barrier();

  std::string name_;
  int size_;
  int rank_;
  const Device& device_;
  Shared* shared_;
  uint32_t barriers_ = 0;
  std::atomic<bool> aborted_ = false;
};

}  // namespace allsum::fake_cuda
