#pragma once

#include <deque>
#include <map>

#include "client/lib/combine/team.hpp"

namespace allsum::client {

// The rails that this rank carries for its host. A rail is a job on the reducers whose ranks are the hosts,
// and a piece is one call of it.
class Rails {
 public:
  // Starts to join them, if the job has several hosts.
  Rails(const Team& team, const RuntimeSettings& world);

  // Until all have started. Gives the failure of one that has not, or that of `world`.
  std::optional<proto::Failure> wait_until_started(const Outcomes& world);

  void post(uint64_t piece, const proto::Call& call, std::byte* values);
  // A piece that has come back since, if one has.
  std::optional<uint64_t> take_returned();
  // Why one of the pieces before `end` will never come back, if that is so.
  std::optional<proto::Failure> failure_before(uint64_t end) const;

  // After a close, this rank's or another's, a rail with no call in flight waits until the other hosts have
  // its last results. Only the first cause counts.
  void begin_stopping(const proto::Failure& why);
  void wait_until_stopped() const;
  // These are for any thread.
  void abort();
  std::vector<const Communicator*> communicators() const;

 private:
  struct Rail {
    explicit Rail(RuntimeSettings settings) : communicator(std::move(settings)) {}

    Communicator communicator;
    std::deque<uint64_t> pieces;  // in flight
    uint64_t returned = 0;
  };

  proto::Failure failure_of(size_t index) const;

  const Team& team_;
  std::map<size_t, Rail> rails_;
  bool is_stopping_ = false;
};

}  // namespace allsum::client
