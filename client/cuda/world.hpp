// The host communicator of all of a job's GPUs. They meet through it, and it alone decides who is in the next
// generation, so that all rails and nodes come to the same decision. It carries none of the user's calls.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "client/cuda/bootstrap.hpp"
#include "client/cuda/failure.hpp"

namespace allsum::cuda {

// One change of the GPUs' generation may take several of liballsum's, through which this stays one object.
class World final : public Bootstrap {
 public:
  // ---- For one thread at a time. They throw a GpuFailure. ----

  void create(const CudaSettings& settings);
  void join(const CudaSettings& settings);
  void shrink();
  bool regroup();
  void leave();
  // Moves the other's communicator here. Its ranks are from now on the ones that the user knows.
  void take_over(World& other);
  void close();

  // ---- For any thread ----

  bool is_open() const { return current() != nullptr; }
  int rank() const { return allsum_comm_rank(current().get()); }
  int world_size() const override { return allsum_comm_world_size(current().get()); }
  std::optional<GpuFailure> failure() const;
  // Takes the user's ranks.
  void exclude(const std::vector<int>& ranks);
  // The other ranks count this one as having left, so it must never go on. The first reason is kept.
  void abort(const GpuFailure& why);
  bool is_aborted() const;

 private:
  using Handle = std::shared_ptr<allsum_comm>;

  void gather(std::span<const std::byte> mine, std::span<std::byte> all) override;
  Handle current() const;
  void replace(Handle next, std::vector<int> users_ranks);
  void move_on(allsum_comm* next);
  void check_status(allsum_status status, const char* prefix = "") const;
  GpuFailure translate(const Error& error, const char* prefix) const;

  // Set during creation, if that has a shorter limit than the communicator's calls.
  std::optional<Seconds> exchange_limit_;

  mutable std::mutex mutex_;
  Handle comm_;
  std::vector<int> users_ranks_;  // by rank in `comm_`, whose further ranks are joiners
  std::optional<GpuFailure> abort_reason_;
};

}  // namespace allsum::cuda
