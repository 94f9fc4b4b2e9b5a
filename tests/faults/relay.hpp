// A stand-in for the network between workers and one reducer, on loopback, that can hold bytes back.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/net/socket.hpp"
#include "proto/codec.hpp"

namespace allsum::test {

class Relay {
 public:
  enum Direction { kUp, kDown };  // up is towards the reducer
  static constexpr int kEveryRank = -1;

  // The relay learns a connection's rank from the message after the handshake, so a block starts there.
  struct Block {
    int rank = kEveryRank;
    Direction direction = kDown;
    bool lanes_only = false;
  };

  struct Flip {
    size_t connection = 0;  // in the order of dialling
    Direction direction = kDown;
    size_t offset = 0;
    size_t bit = 0;
  };

  explicit Relay(const std::string& reducer);
  ~Relay();

  std::string address() const;

  // On the lanes that `rank` has now, only `bytes` more come down until it enters another view.
  void hold_answers(int rank, size_t bytes = 0);
  // Whether such a lane has used up its bytes, and the rank has read them all.
  bool has_held_answers() const;
  // Applies to later connections too, until unblock().
  void block(const Block& block);
  void hold_new_connections() { accepting_ = false; }
  void unblock();
  void flip(const Flip& flip);
  // Flips a bit `offset` bytes into what the rank's lane, which must be idle, carries next.
  void flip_on_lane(int rank, Direction direction, size_t offset);
  bool has_flip_pending() const;

  size_t connections_accepted() const { return accepted_; }
  // Whether a heartbeat has said that its rank is closing.
  bool has_seen_closing() const { return has_seen_closing_; }

  void start_recording() { records_ = true; }
  // What each connection has carried in one direction.
  std::vector<std::string> recording(Direction direction) const;

 private:
  struct Flow {
    net::Fd from;
    std::string unsent;
    size_t allowance = SIZE_MAX;
    size_t carried = 0;
    bool ended = false;
  };
  struct Connection {
    size_t serial = 0;
    std::array<Flow, 2> flows;
    proto::MessageReader messages;  // from the worker, until it turns out to be a lane
    std::optional<int> rank;
    bool is_lane = false;
  };

  void run();
  void accept();
  bool is_blocked(const Connection& connection, Direction direction) const;
  void move_bytes(Connection& connection, Direction direction);
  void read_messages(Connection& connection, std::string_view bytes);

  net::Address reducer_;
  net::Fd listener_;
  mutable std::mutex mutex_;
  std::list<Connection> connections_;
  std::atomic<size_t> accepted_ = 0;
  std::atomic<bool> has_seen_closing_ = false;
  std::vector<Block> blocks_;
  std::optional<Flip> flip_;
  std::array<std::vector<std::string>, 2> recordings_;
  std::atomic<bool> records_ = false;
  std::atomic<bool> accepting_ = true;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace allsum::test
