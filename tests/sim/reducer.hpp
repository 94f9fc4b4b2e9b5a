#pragma once

#include <list>
#include <map>

#include "server/core/registry.hpp"
#include "tests/sim/simulation.hpp"

namespace allsum::sim {

// A reducer's machine: the real Registry and ReducerLanes, driven as server/runtime drives them.
class SimReducer final : server::ControlIo {
 public:
  SimReducer(Simulation& sim, size_t index);
  ~SimReducer() override { registry_.reset(); }

  // Each is followed by a new process after `outage`, which may be kNever.
  void kill(Duration outage);
  void drain(Duration outage);
  void freeze(Duration length);

  bool is_up() const { return registry_.has_value(); }

 private:
  struct AcceptedConnection final : server::Peer {
    explicit AcceptedConnection(Socket accepted) : socket(std::move(accepted)) {}
    void send(const proto::Message& message) override { socket.send(message); }
    void hang_up() override { dismissed = true; }
    std::string address() const override { return "worker" + std::to_string(socket.connection().worker); }
    bool encrypted() const override { return false; }
    bool host_answers() const override { return !socket.is_cut_off(); }

    Socket socket;
    proto::MessageReader reader;
    bool answered = false;
    bool joined = false;
    bool dismissed = false;
  };
  struct ServedLane {
    ServedLane(const server::LaneShape& shape, server::TrafficCounters& traffic)
        : lane(shape, traffic), sockets(shape.world_size) {}
    server::ReducerLane lane;
    std::vector<Socket> sockets;
  };
  struct Lingering {
    Socket socket;
    Time until;
  };

  void start();
  void run_control();
  void serve(AcceptedConnection& connection, Time now);
  void attach(Socket socket, const proto::Attach& attach);
  void linger(Socket socket);
  void run_lanes();
  bool serve_rank(server::ReducerLane& lane, size_t rank, Socket& socket);

  uint64_t open_session(const server::Grant& grant, const std::shared_ptr<server::JobStats>& stats) override;
  void widen_session(uint64_t session, const server::Grant& grant) override;
  void retire_session(uint64_t session) override;
  uint32_t attached(uint64_t session) const override;
  proto::Ranks awaited(uint64_t session, uint64_t chunk) override;
  void log(LogLevel level, const std::string& line) override;

  Simulation& sim_;
  size_t index_;
  proto::ReducerId id_ = 0;
  server::Limits limits_;
  Actor control_;
  Actor lane_thread_;
  server::TrafficCounters traffic_;

  Time starts_at_{};
  Time tick_due_{};
  Time drained_by_ = kNever;
  Duration outage_after_drain_{};
  AwakeTime awake_;
  std::list<AcceptedConnection> connections_;
  std::list<Lingering> lingering_;
  std::map<uint64_t, std::list<ServedLane>> sessions_;
  std::optional<server::Registry> registry_;
};

}  // namespace allsum::sim
