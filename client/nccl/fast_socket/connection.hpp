// What both ends of a Fast Socket connection have: sockets, a ring of requests and one way to end.
//
// NCCL's threads call the public members, one at a time under a lock, and do the control socket's I/O
// themselves. Each data socket, a lane, is served by one worker thread.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/nccl/fast_socket/workers.hpp"
#include "client/nccl/plugin.hpp"
#include "client/nccl/report.hpp"

namespace allsum::nccl {

class Connection;

struct Request {
  Connection* connection = nullptr;  // null while the slot is free
  uint64_t number = 0;
  std::byte* data = nullptr;
  size_t bytes = 0;
};

class Connection {
 public:
  using LaneSet = uint32_t;  // a bit for each
  static_assert(kMaxDataSockets <= 32);

  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  virtual ~Connection() = default;

  // Starts the workers. Call close() afterwards, even if it throws.
  void open();
  // Null if too many are in flight.
  Request* post(void* data, size_t bytes);
  // Advances every request. Once this one is done, gives the message's size and frees the request.
  std::optional<size_t> test(Request& request);
  // NCCL is about to free the region. If a request still uses it, that is an abort and ends the connection.
  void release(const Region& region);
  // Never waits for the peer.
  void close();

 protected:
  // The control socket comes first.
  Connection(std::vector<net::Fd> sockets, const NetSettings& settings);

  static size_t slot(uint64_t number) { return number % abi::kMaxRequests; }
  const Request& request(uint64_t number) const { return requests_[slot(number)]; }
  uint64_t posted() const { return posted_; }

  const NetSettings& settings() const { return settings_; }
  const std::string& peer() const { return peer_; }
  const net::Fd& control() const { return sockets_.front(); }
  const net::Fd& lane_socket(size_t lane) const { return sockets_[lane + 1]; }
  size_t lanes() const { return lanes_; }
  void poke(LaneSet lanes) const;

  // The first thing that a worker's serve() threw, or null.
  std::exception_ptr lane_failure() const { return lane_failed_ ? lane_failure_ : nullptr; }

 private:
  virtual void start(const Request& request) = 0;
  virtual std::optional<size_t> advance(const Request& request) = 0;
  virtual void serve(size_t lane) = 0;
  // Before a reset, so that what NCCL writes to its buffers next is not sent as part of a message.
  virtual void take_back_pages() {}
  virtual std::string counters() const = 0;

  void serve_or_note_failure(size_t lane) noexcept;
  void check_peer_answers();
  [[noreturn]] void end_with_current_exception();
  void stop_workers();
  void reset_sockets();

  const NetSettings& settings_;
  std::vector<net::Fd> sockets_;
  const size_t lanes_;
  const std::string peer_;
  std::deque<Watch> watches_;

  std::mutex calls_;
  std::array<Request, abi::kMaxRequests> requests_;
  uint64_t posted_ = 0;
  Clock::time_point last_check_ = Clock::now();
  std::optional<Failure> ended_;

  std::once_flag lane_failure_once_;
  std::exception_ptr lane_failure_;
  std::atomic<bool> lane_failed_{false};
};

}  // namespace allsum::nccl
