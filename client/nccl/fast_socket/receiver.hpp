#pragma once

#include "client/nccl/fast_socket/net_comm.hpp"
#include "client/nccl/fast_socket/wire.hpp"

namespace allsum::nccl {

class Receiver final : public NetComm {
 public:
  Receiver(std::vector<net::Fd> sockets, const NetSettings& settings);

 private:
  // A posted receive whose header has come. Only payload is written to `data`: the GPU may be watching it.
  struct IncomingMessage {
    std::byte* data = nullptr;
    size_t bytes = 0;
    bool spread = false;
    size_t unclaimed = 0;  // bytes that no stripe has claimed yet; under matching_
    std::atomic<size_t> arrived{0};
  };

  // The stripe being read from one data socket. It belongs to the thread that serves that socket.
  struct StripeReader {
    StripeHeader header{};
    size_t read = 0;                     // of the header and the stripe
    IncomingMessage* message = nullptr;  // once the stripe has been matched
  };

  void start(const NetRequest& request) override;
  std::optional<size_t> advance(const NetRequest& request) override;
  void serve(size_t index) override;
  std::string counters() const override;

  std::exception_ptr find_data_failure();
  bool is_done(const NetRequest& request) const;
  void use_buffered();
  void match_header(const MessageHeader& header);
  bool read_control();
  void acknowledge(bool delays_next);
  bool send_receipts();
  IncomingMessage* claim(size_t index, const StripeHeader& header);

  // For NCCL's thread. The control socket is buffered, so that one read brings a header and its payload.
  std::array<std::byte, sizeof(MessageHeader) + kSmallMessageBytes> buffer_;
  size_t buffer_begin_ = 0;
  size_t buffer_end_ = 0;
  uint64_t control_done_ = 0;  // messages that the control socket is done with
  std::exception_ptr control_failure_;
  bool may_delay_acks_ = true;
  bool is_delaying_acks_ = false;
  bool ack_owed_ = false;
  bool busy_polling_ = false;
  uint64_t busy_polls_ = 0;

  std::vector<StripeReader> readers_;
  std::atomic<SocketSet> closed_{0};  // by the sender, and read to their ends

  std::mutex owing_;
  std::vector<uint8_t> owed_receipts_;

  std::mutex matching_;
  std::array<IncomingMessage, abi::kMaxRequests> messages_;
  uint64_t headers_read_ = 0;  // messages whose headers have been read
  SocketSet waiting_ = 0;      // data sockets whose next stripe came before its message's header
};

}  // namespace allsum::nccl
