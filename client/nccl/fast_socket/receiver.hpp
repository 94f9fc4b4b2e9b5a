#pragma once

#include "client/nccl/fast_socket/net_comm.hpp"
#include "client/nccl/fast_socket/wire.hpp"
#include "common/base/thread_checker.hpp"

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
    // Bytes read, and bytes whose receipts have been sent. The sender may close once it has every receipt, so
    // a closed socket is no error once all has arrived. This process may exit once the message is done, so it
    // is done only when all is acknowledged.
    std::atomic<size_t> arrived{0};
    std::atomic<size_t> acknowledged{0};
  };

  // The stripe being read from one data socket. It belongs to that socket's helper thread.
  struct StripeReader {
    ThreadChecker thread;
    StripeHeader header{};
    size_t read = 0;                     // of the header and the stripe
    IncomingMessage* message = nullptr;  // once the stripe has been matched
  };

  void start(const NetRequest& request) override;
  std::optional<size_t> advance(const NetRequest& request) override;
  void serve(size_t index) override;
  std::string counters() const override;

  bool is_done(const NetRequest& request) const;
  void use_buffered();
  void match_header(const MessageHeader& header);
  bool fill_buffer();
  void acknowledge();
  IncomingMessage* claim(size_t index, const StripeHeader& header);

  // For NCCL's thread. The control socket is buffered, so that one read brings a header and its payload.
  std::array<std::byte, 32 << 10> buffer_;
  size_t buffer_begin_ = 0;
  size_t buffer_end_ = 0;
  uint64_t control_done_ = 0;  // messages that the control socket is done with
  std::exception_ptr control_failure_;
  bool delaying_acks_ = true;
  bool ack_owed_ = false;
  bool busy_polling_ = false;
  uint64_t busy_polls_ = 0;

  std::vector<StripeReader> readers_;

  std::mutex matching_;
  std::array<IncomingMessage, abi::kMaxRequests> messages_;
  uint64_t headers_read_ = 0;  // messages whose headers have been read
  SocketSet waiting_ = 0;      // data sockets whose next stripe came before its message's header
};

}  // namespace allsum::nccl
