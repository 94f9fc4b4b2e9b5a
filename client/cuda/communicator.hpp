// Puts the parts of one rank together, and takes them apart in the right order.
#pragma once

#include <mutex>
#include <optional>

#include "client/cuda/network.hpp"
#include "client/cuda/pipeline.hpp"
#include "client/cuda/watchdog.hpp"

namespace allsum::cuda {

class Communicator {
 public:
  explicit Communicator(const Settings& settings);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  void queue(const Call& call, CUstream stream);
  // Whether the call finished in time. Throws its Failure.
  bool wait(uint64_t call, Seconds limit);

  Ledger& ledger() const { return *ledger_; }
  const Topology& topology() const { return *topology_; }
  const allsum_comm* rail() const { return rail_.get(); }
  allsum_cuda_counters counters() const;

 private:
  void set_up(const Settings& settings);
  void join_rail(const Settings& settings, uint64_t nonce);
  void take_apart();

  Gpu gpu_;
  std::mutex queueing_;
  // In the order made.
  std::optional<Topology> topology_;
  std::optional<Staging> staging_;
  std::optional<Board> board_;
  std::unique_ptr<Ledger> ledger_;
  Network rail_;
  std::optional<Pump> pump_;
  std::optional<NodeLink> node_;
  std::optional<Pipeline> pipeline_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace allsum::cuda
