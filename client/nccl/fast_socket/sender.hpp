#pragma once

#include "client/nccl/fast_socket/flow_share.hpp"
#include "client/nccl/fast_socket/net_comm.hpp"
#include "client/nccl/fast_socket/stripe_writer.hpp"
#include "client/nccl/fast_socket/striper.hpp"

namespace allsum::nccl {

class Sender final : public NetComm {
 public:
  Sender(std::vector<net::Fd> sockets, const NetSettings& settings);

 private:
  struct DataSocket {
    StripeWriter writer;  // for the thread that serves it
    // The rest is under striping_.
    std::vector<Stripe> inbox;
    bool has_unwritten = false;
    std::deque<uint64_t> awaiting_receipt;  // the message of each stripe
  };

  // It is done when the kernel has let go of its bytes and every stripe has its receipt.
  struct OutgoingMessage {
    bool spread = false;
    std::atomic<size_t> held_bytes{0};
    std::atomic<size_t> receipts_due{0};
  };

  void start(const NetRequest& request) override;
  std::optional<size_t> advance(const NetRequest& request) override;
  void serve(size_t index) override;
  bool hand_to_kernel() override;
  void recall_zero_copy_pages() override;
  std::string counters() const override;

  bool goes_direct(const NetRequest& request);
  void write_control();
  void read_receipts();

  // Called under striping_. They return the data sockets that got a stripe.
  SocketSet stripe_by_progress();
  SocketSet cut_stripe(size_t index, size_t bytes);

  // For NCCL's thread.
  uint64_t control_done_ = 0;  // messages that the control socket is done with
  size_t control_written_ = 0;
  std::exception_ptr receipts_failure_;
  double flow_rate_ = 0;
  uint64_t spread_messages_ = 0;
  uint64_t direct_messages_ = 0;

  std::array<OutgoingMessage, abi::kMaxRequests> messages_;

  FlowShare flow_share_;

  std::mutex striping_;
  std::deque<DataSocket> data_sockets_;
  std::deque<Stripe> unassigned_;  // what is left of each large message
  Striper striper_;
};

}  // namespace allsum::nccl
