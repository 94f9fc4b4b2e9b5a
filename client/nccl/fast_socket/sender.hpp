#pragma once

#include "client/nccl/fast_socket/balancer.hpp"
#include "client/nccl/fast_socket/connection.hpp"
#include "client/nccl/fast_socket/send_lane.hpp"

namespace allsum::nccl {

class Sender final : public Connection {
 public:
  Sender(std::vector<net::Fd> sockets, const NetSettings& settings);

 private:
  struct Lane {
    SendLane io;                 // its worker's
    std::vector<Piece> inbox;    // under dealing_
    bool has_unwritten = false;  // likewise
  };

  void start(const Request& request) override;
  std::optional<size_t> advance(const Request& request) override;
  void serve(size_t index) override;
  void take_back_pages() override;
  std::string counters() const override;

  bool is_spread(const Request& request) const { return request.bytes > settings().direct_bytes; }
  void write_control();

  // Under dealing_. They return the lanes that got a piece.
  LaneSet deal_by_progress();
  LaneSet deal_evenly();
  LaneSet give(size_t lane, size_t bytes);

  // NCCL's thread.
  uint64_t recorded_ = 0;  // messages that the control socket is done with
  size_t record_written_ = 0;
  uint64_t spread_messages_ = 0;
  uint64_t direct_messages_ = 0;
  uint64_t inline_messages_ = 0;

  std::array<std::atomic<size_t>, abi::kMaxRequests> unfinished_bytes_{};

  std::mutex dealing_;
  std::deque<Lane> lanes_;
  std::deque<Piece> undealt_;  // what is left of each large message
  Balancer balancer_;
  size_t next_in_turn_ = 0;
};

}  // namespace allsum::nccl
