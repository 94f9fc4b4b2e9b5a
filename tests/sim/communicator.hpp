#pragma once

#include <map>

#include "client/lib/core/council.hpp"
#include "client/lib/core/lane.hpp"
#include "client/lib/core/membership.hpp"
#include "tests/sim/buffers.hpp"
#include "tests/sim/simulation.hpp"

namespace allsum::sim {

// The real Membership, CallQueue and WorkerLanes, driven as client/lib/runtime drives them.
class SimCommunicator final : client::ControlIo {
 public:
  // `program` is woken when the job starts or ends, and when a call finishes or fails.
  SimCommunicator(Simulation& sim, size_t index, client::CoreSettings settings, Actor& program);

  const client::CoreSettings& settings() const { return settings_; }
  const client::Membership& membership() const { return membership_; }
  const client::Outcomes& calls() const { return call_queue_; }
  client::Roster& roster() { return membership_.roster(); }
  client::Council& council() { return council_; }
  uint64_t post(const proto::Call& call, Buffers& buffers);
  void close();
  void abort();

  // ---- Faults ----

  void drop_sockets();
  void freeze_until(Time until);
  // Sets arbitrary weights, at a moment that the WeightTuner would seldom hit.
  void change_weights();
  // Starts a view with more lanes or a larger window, as rank 0 does at rates that a run does not reach.
  void grow();

  // ---- For judging ----

  bool is_recovering() const {
    return membership_.has_started() && !membership_.has_ended() && !membership_.is_running();
  }
  bool is_stopping() const { return stop_request_ != StopRequest::kNone; }
  size_t reducers_in_use() const { return last_view_ack_.view.in_use(); }
  Time failed_at() const { return failed_at_; }
  Duration longest_pause() const { return longest_pause_; }
  const std::vector<std::string>& warnings() const { return warnings_; }
  void add_to_coverage() const;

 private:
  enum class StopRequest { kNone, kClose, kAbort };
  struct Control {
    Socket socket;
    proto::MessageReader reader;
    bool is_up = false;
    size_t machine = 0;  // the reducer that the slot's address leads to
  };
  struct OpeningLane {
    Socket socket;
    size_t reducer;
    proto::Attach attach;
  };
  struct OpenLane {
    OpenLane(SimCommunicator& owner, OpeningLane opening)
        : lane(owner.settings_, owner.call_queue_, owner.counters_, opening.reducer),
          socket(std::move(opening.socket)) {}
    client::WorkerLane lane;
    Socket socket;
    std::optional<proto::Failure> failure;
  };

  void run_control();
  void deliver_lookups();
  std::vector<std::string> addresses_of(const std::string& name);
  void note_view(const proto::View& view);
  void deliver_control(size_t reducer);
  void deliver_lanes();
  void deliver_growth();
  void run_io(size_t thread);
  void note_replay(const client::ChunkTask& task);

  void look_up(size_t source, const std::string& name, Duration max_age) override;
  void dial(size_t reducer, const std::string& address, const std::string& secret) override;
  void hang_up(size_t reducer) override;
  void park(size_t reducer) override;
  void close_parked(size_t reducer) override { parked_[reducer].clear(); }
  void send(size_t reducer, const proto::Message& message) override;
  void open_lane(size_t reducer, const proto::Attach& attach) override;
  void reset_lanes(const std::vector<bool>& closing) override;
  void log(LogLevel level, const std::string& line) override;

  Simulation& sim_;
  size_t index_;
  const WorkerSpec& spec_;
  client::CoreSettings settings_;
  Actor& program_;
  Actor control_;
  std::vector<std::unique_ptr<Actor>> io_threads_;
  client::CommCounters counters_;
  client::CallQueue call_queue_;
  AwakeTime awake_;
  client::Membership membership_;
  client::PoolCouncil council_{settings_, call_queue_, membership_.roster()};

  std::map<size_t, std::string> lookups_;  // by source
  std::map<size_t, Control> controls_;     // by slot
  std::map<size_t, std::vector<Socket>> parked_;
  std::vector<OpeningLane> openings_;
  std::map<proto::LaneId, OpenLane> lanes_;
  std::optional<std::pair<size_t, proto::Failure>> lost_lane_;
  std::vector<client::Answer> answered_;
  std::vector<client::ChunkTask> tasks_;
  std::vector<std::byte> receive_buffer_;
  proto::ViewAck last_view_ack_;
  bool grows_ = false;
  bool has_changed_weights_ = false;

  StopRequest stop_request_ = StopRequest::kNone;
  Time moved_at_{};
  Time failed_at_ = kNever;
  Duration longest_pause_{};
  std::vector<std::string> warnings_;
};

}  // namespace allsum::sim
