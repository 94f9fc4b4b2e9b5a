// One end of a Fast Socket connection, NCCL's "comm": its sockets, a ring of requests and its first error.
//
// NCCL's threads call the public members, one at a time under a lock, and do the control socket's I/O
// themselves. Each data socket is served by one helper thread or, if there are none, by them too.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/nccl/fast_socket/exit_flush.hpp"
#include "client/nccl/fast_socket/helper_threads.hpp"
#include "client/nccl/fast_socket/wire.hpp"
#include "client/nccl/plugin.hpp"

namespace allsum::nccl {

class NetComm;

struct NetRequest {
  NetComm* connection = nullptr;  // null while the slot is free
  uint64_t number = 0;
  std::byte* data = nullptr;
  size_t bytes = 0;
};

class NetComm {
 public:
  using SocketSet = uint32_t;  // a bit for each data socket
  static_assert(kMaxDataSockets <= 32);

  NetComm(const NetComm&) = delete;
  NetComm& operator=(const NetComm&) = delete;
  virtual ~NetComm() = default;

  // Hands the data sockets to the helper threads. Call close() afterwards, even if it throws.
  void open();
  // Null if too many requests are in flight.
  NetRequest* post(void* data, size_t bytes);
  // Advances every request. Once this one is done, gives the message's size and frees the request.
  std::optional<size_t> test(NetRequest& request);
  // NCCL is about to free the region. If a request still uses it, that is an abort and ends the connection.
  void release(const MemoryRegion& region);
  // Never waits for the peer.
  void close();

 protected:
  // The control socket, the receipt socket and the data sockets.
  NetComm(std::vector<net::Fd> sockets, const NetSettings& settings);

  static size_t slot(uint64_t number) { return number % abi::kMaxRequests; }
  const NetRequest& request(uint64_t number) const { return requests_[slot(number)]; }
  uint64_t posted() const { return posted_; }

  const NetSettings& settings() const { return settings_; }
  const std::string& peer() const { return peer_; }
  const net::Fd& control() const { return sockets_.front(); }
  const net::Fd& receipt_socket() const { return sockets_[1]; }
  const net::Fd& data_socket(size_t index) const { return sockets_[kFirstDataSocket + index]; }
  size_t data_socket_count() const { return data_socket_count_; }
  bool has_helpers() const { return settings_.threads != 0; }
  void wake(SocketSet sockets) const;
  // Does the helper threads' work if there are none.
  void serve_here();

  // The first exception that serve() threw, or null.
  std::exception_ptr helper_failure() const { return helper_failed_ ? helper_failure_ : nullptr; }

 private:
  virtual void start(const NetRequest& request) = 0;
  virtual std::optional<size_t> advance(const NetRequest& request) = 0;
  virtual void serve(size_t index) = 0;
  // For the process's exit. True once the kernel has all that was posted, and would deliver it alone.
  virtual bool hand_to_kernel() { return true; }
  // Called before a reset, so that the kernel does not send what NCCL writes to its buffers afterwards.
  virtual void recall_zero_copy_pages() {}
  virtual std::string counters() const = 0;

  void serve_or_note_failure(size_t index) noexcept;
  bool flush() noexcept;
  void check_peer_answers();
  [[noreturn]] void fail_with_current_exception();
  void stop_helpers();
  void reset_sockets();

  const NetSettings& settings_;
  std::vector<net::Fd> sockets_;
  const size_t data_socket_count_;
  const std::string peer_;
  std::deque<SocketWatch> watches_;
  std::optional<ExitFlush> exit_flush_;

  std::mutex mutex_;
  std::array<NetRequest, abi::kMaxRequests> requests_;
  uint64_t posted_ = 0;
  Clock::time_point last_check_ = Clock::now();
  std::optional<NcclError> error_;

  std::once_flag helper_failure_once_;
  std::exception_ptr helper_failure_;
  std::atomic<bool> helper_failed_{false};
};

}  // namespace allsum::nccl
