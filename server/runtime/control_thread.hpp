#pragma once

#include <atomic>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "common/base/random.hpp"
#include "common/net/clock.hpp"
#include "common/net/handshake.hpp"
#include "proto/snapshot.hpp"
#include "server/core/registry.hpp"
#include "server/runtime/acceptor.hpp"
#include "server/runtime/cpu_cost.hpp"
#include "server/runtime/lane_thread.hpp"

namespace allsum::server {

struct ReducerSettings {
  size_t threads = 1;
  uint64_t memory = 0;
  size_t jobs = 0;
  size_t descriptors = 0;  // the process's limit
  net::Credentials credentials;
};

// The reducer. Its own thread accepts connections, runs their handshakes and the Registry, and hands each
// lane connection to the thread that owns its lane. No chunk passes through it, so load does not delay
// heartbeats.
class ControlThread final : private ControlIo {
 public:
  // `metrics_listener` may be empty.
  ControlThread(const ReducerSettings& settings, net::Fd listener, net::Fd metrics_listener);
  ~ControlThread() override;

  // Asks the workers to go on without this reducer, and returns once they have or `limit` has passed.
  void drain(Duration limit);
  // Whether it had no job a moment ago.
  bool is_idle() const { return is_idle_; }

 private:
  class AcceptedConnection;
  struct Session {
    Grant grant;
    std::shared_ptr<JobStats> stats;
    size_t first_thread;
    uint32_t attached = 0;
    std::vector<std::future<std::vector<OpenChunk>>>
        open_chunk_queries;  // one a lane, while a chunk is overdue
  };

  uint64_t open_session(const Grant& grant, const std::shared_ptr<JobStats>& stats) override;
  void widen_session(uint64_t session, const Grant& grant) override;
  void retire_session(uint64_t session) override;
  uint32_t attached(uint64_t session) const override;
  proto::Ranks awaited(uint64_t session, uint64_t chunk) override;
  uint32_t cpu_ns_per_mib() const override { return cpu_cost_.ns_per_mib(); }
  void log(LogLevel level, const std::string& line) override;
  LaneThread& thread_of(const Session& session, size_t lane);

  void serve(net::Fd socket, Acceptor::PendingSlot& slot);
  std::optional<proto::Message> read_first_message(AcceptedConnection& connection,
                                                   Acceptor::PendingSlot& slot);
  void serve_rank(AcceptedConnection& connection);
  void answer_status_request(AcceptedConnection& connection);
  void reject(net::Fd socket);
  void log_failed_handshake(const std::string& address, const std::string& why);
  void run_ticks();
  Time now();
  proto::Snapshot snapshot();

  ReducerSettings settings_;
  proto::ReducerId instance_ = random_id();
  Time started_ = net::now();
  std::vector<std::unique_ptr<LaneThread>> lane_threads_;
  std::map<uint64_t, Session> sessions_;
  size_t next_thread_ = 0;
  CpuCost cpu_cost_;
  Registry registry_;
  AwakeTime awake_;
  Waiter* ticker_ = nullptr;
  std::atomic<bool> is_idle_ = true;
  uint64_t failed_handshakes_ = 0;
  uint64_t unlogged_failures_ = 0;
  Time log_paced_until_{};
  EventLoop loop_{"allsum-control"};
  Acceptor acceptor_;
  std::optional<Acceptor> metrics_acceptor_;
};

}  // namespace allsum::server
