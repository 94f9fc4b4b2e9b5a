// TCP as the state machines see it: ordered bytes that come late and in pieces, fill buffers, stall, and end.
#pragma once

#include <sys/uio.h>

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "proto/codec.hpp"
#include "tests/sim/clock.hpp"

namespace allsum::sim {

enum Direction : size_t { kToReducer, kToWorker };
// A partition of one layer stops the layers after it too.
enum Layer : size_t { kControl, kLaneHandshake, kChunks, kLayers };

inline constexpr size_t kAny = SIZE_MAX;

// Between one worker and one reducer.
struct Route {
  Duration latency{};
  size_t buffer_bytes = 0;  // a lane's, each way
  std::array<std::array<Time, kLayers>, 2> blocked_until{};
};

struct Connection {
  struct Pipe {
    struct Segment {
      size_t end;
      Time arrival;
    };
    // Sent without a copy: what arrives is what the sender's memory holds at that moment.
    struct Loan {
      size_t start;
      std::span<const std::byte> memory;
    };
    void copy_loans();

    std::vector<std::byte> bytes;
    std::vector<Loan> loans;
    std::vector<Segment> segments;
    size_t next_segment = 0;
    size_t arrived = 0;
    size_t taken = 0;
    size_t flipped_byte = kAny;
    std::byte flipped_bit{};
    Time ends_at = kNever;
    bool writer_waits = false;
    Actor* reader = nullptr;  // null once that end is closed
  };

  size_t serial = 0;  // in the order of dialling
  size_t worker = 0;
  size_t reducer = 0;
  Route* route = nullptr;
  Layer layer = kControl;
  proto::ReducerId reducer_id = 0;  // as the handshake gives it
  bool is_reset = false;
  std::array<Pipe, 2> pipes;
};

// Counts down the watched bytes as they are read. At zero it fires, and stops all reading at that byte.
struct ByteTrigger {
  size_t bytes = 0;
  std::optional<bool> chunks = true;  // or all other bytes; both if empty
  size_t reducer = kAny;
  size_t connection = kAny;  // a serial
  size_t direction = kAny;
  size_t worker = kAny;
};

// Where a trigger fired.
struct TriggerPoint {
  std::shared_ptr<Connection> connection;
  Direction direction = kToReducer;
};

class SimNetwork;

// One end of a connection. It closes when it goes.
class Socket {
 public:
  Socket() = default;
  Socket(SimNetwork& network, std::shared_ptr<Connection> connection, Direction incoming)
      : network_(&network), connection_(std::move(connection)), incoming_(incoming) {}
  Socket(Socket&& other) noexcept { *this = std::move(other); }
  Socket& operator=(Socket&& other) noexcept;
  ~Socket() { close(false); }

  explicit operator bool() const { return connection_ != nullptr; }
  Connection& connection() const { return *connection_; }
  bool failed() const { return failed_; }
  // As net::is_unacknowledged.
  bool is_cut_off() const;
  void hand_to(Actor& actor);
  // An abrupt end loses what is still on its way.
  void close(bool abruptly);

  // As net::Stream. The owner is woken when it is worth trying again.
  size_t read(std::span<std::byte> into);
  size_t write(std::span<const iovec> parts, bool zero_copy = false);

  // As net::Channel. One byte each way stands for the handshake.
  void send(const proto::Message& message);
  std::optional<proto::Message> receive(proto::MessageReader& reader);
  bool is_damaged() const { return damaged_; }
  void greet();
  bool is_greeted();

 private:
  Connection::Pipe& in() const { return connection_->pipes[incoming_]; }
  Connection::Pipe& out() const { return connection_->pipes[1 - incoming_]; }
  Time blocked_until() const { return connection_->route->blocked_until[incoming_][connection_->layer]; }

  SimNetwork* network_ = nullptr;
  std::shared_ptr<Connection> connection_;
  Direction incoming_ = kToWorker;
  bool failed_ = false;
  bool damaged_ = false;
  bool greeted_ = false;
};

class SimNetwork {
 public:
  // Takes the reducer's end of a new connection, or lets it close.
  using Listener = std::function<void(Socket)>;

  SimNetwork(Clock& clock, size_t workers, size_t reducers, size_t chunk_bytes);

  void listen(size_t reducer, Listener listener) { listeners_[reducer] = std::move(listener); }
  Socket dial(size_t worker, size_t reducer, Layer layer, Actor& owner);
  Route& route(size_t worker, size_t reducer) { return routes_[worker * listeners_.size() + reducer]; }
  size_t connections() const { return connections_; }

  void block(size_t worker, size_t reducer, size_t direction, Layer from, Duration length);
  void reset(Connection& connection);
  // In the next byte to be read there.
  void flip_a_bit(const TriggerPoint& place);
  // One write of a lane in `odds` arrives only after a retransmission, and holds up those behind it.
  void lose_packets(size_t odds) { loss_odds_ = odds; }
  size_t losses() const { return losses_; }
  size_t flips() const { return flips_; }  // that were read

  // `watcher` is woken when the trigger fires, and must then take_trigger_point().
  void set_trigger(const ByteTrigger& trigger, Actor& watcher);
  TriggerPoint take_trigger_point() { return std::exchange(fired_at_, {}); }

 private:
  friend class Socket;
  size_t count_down(const std::shared_ptr<Connection>& connection, Direction direction, size_t bytes);
  void end(Connection& connection, size_t direction, bool abruptly);

  Clock& clock_;
  std::vector<Route> routes_;
  std::vector<Listener> listeners_;
  size_t connections_ = 0;
  std::vector<std::byte> encoded_;
  std::optional<ByteTrigger> trigger_;
  Actor* watcher_ = nullptr;
  TriggerPoint fired_at_;
  size_t flips_ = 0;
  size_t loss_odds_ = 0;
  size_t losses_ = 0;
};

}  // namespace allsum::sim
