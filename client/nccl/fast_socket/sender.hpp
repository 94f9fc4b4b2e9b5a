#pragma once

#include "client/nccl/fast_socket/net_comm.hpp"
#include "client/nccl/fast_socket/stripe_writer.hpp"
#include "client/nccl/fast_socket/striper.hpp"

namespace allsum::nccl {

class Sender final : public NetComm {
 public:
  Sender(std::vector<net::Fd> sockets, const NetSettings& settings);

 private:
  struct DataSocket {
    StripeWriter writer;         // for its helper thread only
    std::vector<Stripe> inbox;   // under striping_
    bool has_unwritten = false;  // under striping_
  };

  void start(const NetRequest& request) override;
  std::optional<size_t> advance(const NetRequest& request) override;
  void serve(size_t index) override;
  void recall_zero_copy_pages() override;
  std::string counters() const override;

  bool is_spread(const NetRequest& request) const { return request.bytes > settings().direct_bytes; }
  void write_control();

  // Called under striping_. They return the data sockets that got a stripe.
  SocketSet stripe_by_progress();
  SocketSet stripe_evenly();
  SocketSet cut_stripe(size_t index, size_t bytes);

  // For NCCL's thread.
  uint64_t control_done_ = 0;  // messages that the control socket is done with
  size_t control_written_ = 0;
  uint64_t spread_messages_ = 0;
  uint64_t direct_messages_ = 0;
  uint64_t inline_messages_ = 0;

  std::array<std::atomic<size_t>, abi::kMaxRequests> unfinished_bytes_{};

  std::mutex striping_;
  std::deque<DataSocket> data_sockets_;
  std::deque<Stripe> unassigned_;  // what is left of each large message
  Striper striper_;
  size_t next_in_turn_ = 0;
};

}  // namespace allsum::nccl
