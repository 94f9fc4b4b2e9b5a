#pragma once

#include "client/nccl/fast_socket/connection.hpp"
#include "client/nccl/fast_socket/wire.hpp"

namespace allsum::nccl {

class Receiver final : public Connection {
 public:
  Receiver(std::vector<net::Fd> sockets, const NetSettings& settings);

 private:
  // What a message's record said. Only payload is ever written to `data`: the GPU may be watching it.
  struct Message {
    std::byte* data = nullptr;
    size_t bytes = 0;
    bool spread = false;
    size_t unclaimed = 0;  // by pieces; under matching_
    // The sender may close once it has every receipt, and this process may exit once the message is done.
    // So a message is safe from a closing sender before its receipts go, and done only after.
    std::atomic<size_t> arrived{0};
    std::atomic<size_t> receipted{0};
  };

  // Its worker's.
  struct Lane {
    PieceHeader header{};
    size_t read = 0;             // of the header and the piece
    Message* message = nullptr;  // once the piece has been matched
  };

  void start(const Request& request) override;
  std::optional<size_t> advance(const Request& request) override;
  void serve(size_t index) override;
  std::string counters() const override;

  bool is_done(const Request& request) const;
  void use_buffered();
  void announce(const Record& record);
  bool fill_buffer();
  void acknowledge();
  Message* claim(size_t lane, const PieceHeader& header);

  // NCCL's thread. A record and its payload come out of the kernel in one read.
  std::array<std::byte, 32 << 10> buffer_;
  size_t buffer_begin_ = 0;
  size_t buffer_end_ = 0;
  uint64_t recorded_ = 0;  // messages that the control socket is done with
  std::exception_ptr control_failure_;
  bool delaying_acks_ = true;
  bool ack_owed_ = false;
  bool busy_polling_ = false;
  uint64_t busy_polls_ = 0;

  std::vector<Lane> lanes_;

  std::mutex matching_;
  std::array<Message, abi::kMaxRequests> messages_;
  uint64_t announced_ = 0;  // messages whose records have been read
  LaneSet waiting_ = 0;     // lanes whose next piece came before its record
};

}  // namespace allsum::nccl
