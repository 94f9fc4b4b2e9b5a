#pragma once

#include <allsum/allsum.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <vector>

#include "client/lib/combine/combiner.hpp"
#include "client/lib/runtime/communicator.hpp"

namespace allsum::client {

// What stands behind an allsum_comm. All ranks join one job on the reducers, the world. If no two share a
// host, that carries their calls. Otherwise a Combiner does.
class Group {
 public:
  explicit Group(RuntimeSettings settings) : world_(std::move(settings)) {}

  // Waits for the other ranks. If false, outcomes() has the failure.
  bool start();

  const RuntimeSettings& settings() const { return world_.settings(); }
  const Outcomes& outcomes() const;
  uint64_t post(const proto::Call& call, const void* in, void* out) {
    return combiner_ ? combiner_->post(call, in, out) : world_.call_queue().post(call, in, out);
  }

  bool uses_pool() const { return !combiner_ || combiner_->hosts() > 1; }

  // See Communicator.
  void set_pool_share(double share) {
    for (const Communicator* carrier : carriers()) carrier->set_pool_share(share);
  }
  bool has_pool_share() const { return std::ranges::all_of(carriers(), &Communicator::has_pool_share); }
  void abort() { combiner_ ? combiner_->abort() : world_.abort(); }
  void close();

  // Before start() has returned, from another thread: makes it fail.
  void interrupt_start() { world_.abort(); }

  // ---- For a change of generation ----

  Council& council() { return combiner_ ? combiner_->council() : world_.council(); }
  Roster& roster() { return world_.roster(); }
  // Where joiners show. A job on one host has closed its world, and connects to the pool again for this.
  Roster& door();
  void exclude(const proto::Ranks& ranks);

  // For the exit hook, which may run while another thread is in start().
  void begin_exit();
  void wait_until_stopped() const;
  size_t communicators() const;

  allsum_counters counters() const;
  std::vector<allsum_reducer_counters> reducer_counters() const;

 private:
  // Those that take this rank's bytes to the pool.
  std::vector<const Communicator*> carriers() const {
    return combiner_ ? combiner_->rails() : std::vector{&world_};
  }

  Communicator world_;
  std::optional<Combiner> combiner_;
  std::optional<Communicator> door_;
  std::atomic<bool> has_combiner_ = false;
  std::atomic<bool> has_door_ = false;
  std::atomic<bool> is_exiting_ = false;
};

}  // namespace allsum::client
