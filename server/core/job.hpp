#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/time.hpp"
#include "proto/messages.hpp"
#include "server/core/control_io.hpp"

namespace allsum::server {

inline proto::Refusal mismatch(std::string reason, proto::Ranks ranks) {
  return {.status = proto::Status::kMismatch, .reason = std::move(reason), .ranks = std::move(ranks)};
}

// One communicator as one reducer sees it: which ranks have joined, which view they are in, and how far each
// has come. It only reports what it sees. The workers, who hear from every reducer, decide whether a rank is
// lost. It belongs to the Registry.
class Job {
 public:
  // A silent rank sends no heartbeats. The host of an unreachable one does not acknowledge packets either.
  enum class Presence { kAbsent, kPresent, kSilent, kUnreachable, kClosed, kLeft };

  struct Member {
    Peer* peer = nullptr;
    uint64_t rank_incarnation = 0;
    bool colocated = false;
    uint64_t host = 0;  // these three as in its Join
    bool combines = false;
    proto::OwnReducer own_reducer;
    std::string launch;  // these two likewise
    int32_t global_rank = -1;
    proto::Observations observations;
    Presence presence = Presence::kAbsent;
    std::optional<uint64_t> entered_at;  // its `first_missing` when it entered the current view
    uint64_t reach = proto::kNoChunk;    // as in its ViewAck
    proto::Heartbeat heartbeat;
    Duration silence{};
    Duration host_silence{};
    Time heard{};
    Time host_heard{};
    Time report_due{};
    bool hung_up = false;    // it has said that it will dial again
    bool has_ended = false;  // see Report::ended
  };

  // What a rank that comes back must still be told after the job's last connection has gone.
  struct Remains {
    uint64_t job_incarnation = 0;
    proto::Leave first_leave;
    proto::Ranks left;
    proto::Ranks ended;
  };

  Job(ControlIo& io, Budget& budget, proto::ReducerId self, proto::Join first, const Grant& grant);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  // The first rank's Join, with which the other ranks' must agree.
  const proto::Join& terms() const { return terms_; }
  const Grant& grant() const { return grant_; }
  Grant& grant() { return grant_; }
  const std::shared_ptr<JobStats>& stats() const { return stats_; }
  const std::vector<Member>& members() const { return members_; }
  const std::optional<proto::Leave>& first_leave() const { return first_leave_; }
  const proto::View& view() const { return view_; }
  uint64_t view_changes() const { return view_changes_; }
  // The most reducers that any rank knows of.
  size_t pool_size() const;

  // 0 while the job is forming. Once it is set, no new process can join.
  uint64_t job_incarnation() const { return job_incarnation_; }
  bool has_all_ranks() const { return ranks_in(Presence::kPresent).size() == members_.size(); }
  proto::Ranks ranks_in(Presence presence) const;
  proto::Ranks silent_ranks() const {
    return union_of(ranks_in(Presence::kSilent), ranks_in(Presence::kUnreachable));
  }

  // How `join` contradicts the ranks that have joined, if it does.
  std::optional<proto::Refusal> conflict_with(const proto::Join& join, const Peer& peer) const;
  // Replaces any older connection of the same rank incarnation.
  void add_member(Peer& peer, const proto::Join& join, Time now);
  void remove_member(size_t rank);
  // Only if a rank has left a job that had started.
  std::optional<Remains> remains() const;
  void restore(const Remains& remains);

  // The parties that ask to join a job of this one's name.
  void set_joiners(const std::vector<const Job*>& parties);
  void broadcast(const proto::Message& message);

  // False if a worker may not send this message.
  bool on_message(size_t rank, const proto::Message& message, Time now);
  void tick(Time now);
  // The connections of silent ranks that nobody waits for any more.
  std::vector<Peer*> abandon_peers(Time now);

  // Whether the ranks of `forming` are the ones that this started job lacks, which happens when they missed
  // the Start that the others got. If so it records their incarnations, so that they join this job when they
  // dial again.
  bool claim_missing_ranks(const Job& forming);

 private:
  void on_view_ack(Member& member, const proto::ViewAck& view_ack);
  void on_heartbeat(Member& member, const proto::Heartbeat& heartbeat, Time now);
  void on_leave(size_t rank, proto::Leave leave, Time now);
  void check_silence(size_t rank, Time now);
  void check_progress(Time now);
  void adopt(const proto::View& view);
  void start_or_rejoin();
  bool shares_hosts() const;
  uint16_t hosts() const;
  proto::OwnReducers own_reducers() const;
  bool is_legal(const proto::View& view) const;
  // These three leave out the ranks that have departed.
  proto::Ranks staying_where(const auto& holds) const;
  bool have_all(const auto& holds) const;
  uint64_t lowest(const auto& value_of) const;
  proto::Ranks ended_ranks() const;
  void raise_closing_at(uint64_t first_missing, Time now);
  void report_soon();
  void send_due_reports(Time now);
  uint64_t min_next_to_send() const;
  proto::Report report(Time now) const;
  proto::Ranks stalled_ranks(Time now) const;
  void log(LogLevel level, size_t rank, const std::string& event);

  ControlIo& io_;
  Budget& budget_;
  proto::ReducerId self_;
  proto::Join terms_;
  Grant grant_;
  std::shared_ptr<JobStats> stats_;  // shared with the lanes of every view
  uint64_t job_incarnation_;
  proto::View view_;
  proto::Cause cause_;
  std::vector<Member> members_;
  uint64_t session_ = 0;               // 0 while the job has no lanes here
  std::optional<proto::Start> start_;  // of this view
  uint64_t view_changes_ = 0;
  uint64_t closing_at_ = 0;  // the highest `first_missing` of a rank that is closing or has left
  // The first chunk that every rank has sent to this reducer and some rank has no answer for.
  uint64_t oldest_chunk_ = proto::kNoChunk;
  Time oldest_since_{};
  std::optional<proto::Leave> first_leave_;
  std::vector<proto::Joiner> joiners_;
};

}  // namespace allsum::server
