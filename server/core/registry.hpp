#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/base/thread_checker.hpp"
#include "server/core/budget.hpp"
#include "server/core/job.hpp"

namespace allsum::server {

// All jobs of a reducer: it decides which one a worker belongs to, and admits or refuses it. One name can
// stand for several jobs at once, such as a relaunch and what is left of the run before. It belongs to one
// thread.
class Registry {
 public:
  Registry(ControlIo& io, const Limits& limits, proto::ReducerId self)
      : io_(io), budget_(limits), self_(self) {}

  // `peer` has passed the handshake. It stays valid until it is hung up on or on_closed is called.
  void on_join(Peer& peer, const proto::Join& join, Time now);
  void on_message(Peer& peer, const proto::Message& message, Time now);
  void on_closed(Peer& peer);
  // To be called every 100 ms or so while there are jobs.
  void tick(Time now);

  // Tells every worker, now and later, to go on without this reducer.
  void drain();
  void refuse(Peer& peer, const proto::Refusal& refusal, LogLevel level = LogLevel::kWarning);

  bool draining() const { return draining_; }
  size_t jobs() const { return entries_.size(); }
  void for_each_job(const std::function<void(const Job&)>& visit) const;
  const Budget& budget() const { return budget_; }
  uint64_t refusals() const { return refusals_; }
  uint64_t view_changes() const;

 private:
  struct JobEntry {
    JobEntry(ControlIo& io, Budget& budget, proto::ReducerId self, const proto::Join& first,
             const Grant& grant, Time now)
        : job(io, budget, self, first, grant), waiting_since(now) {}

    Job job;
    std::vector<Peer*> peers;  // its members, and those that wait to be told of a conflict
    // A forming job's first conflict. The refusal is delayed, so that ranks on their way get it too.
    std::optional<proto::Refusal> conflict;
    size_t expected = 0;  // the largest world size that a rank has given
    Time waiting_since;
  };
  using Entries = std::multimap<std::string, JobEntry>;
  struct PeerLocation {
    Entries::iterator entry;
    size_t rank;
  };

  Entries::iterator find(const proto::Join& join);
  Entries::iterator forming(const proto::Join& join);
  void add_peer(Peer& peer, Entries::iterator entry, const proto::Join& join, Time now);
  void merge_forming_job(const proto::Join& join);
  void list_joiners();
  void pass_on(const proto::Invitation& invitation, const Job& from);
  std::optional<proto::Refusal> due_refusal(Entries::iterator entry, Time now);
  void refuse_all(Entries::iterator entry, proto::Refusal refusal);
  void disconnect(Peer& peer);

  ControlIo& io_;
  Budget budget_;
  proto::ReducerId self_;
  Entries entries_;
  std::unordered_map<const Peer*, PeerLocation> locations_;
  std::deque<Job::Remains> ended_jobs_;  // for a rank that comes back after the others have gone
  uint64_t refusals_ = 0;
  uint64_t past_view_changes_ = 0;
  bool draining_ = false;
  ThreadChecker thread_;
};

}  // namespace allsum::server
