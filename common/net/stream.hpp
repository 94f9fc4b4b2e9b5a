#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "common/net/fd.hpp"
#include "proto/messages.hpp"

namespace allsum::net {

class Tls;
class ZeroCopy;

enum class Side { kWorker, kReducer };

// A connection's bytes, plain or in TLS. Nothing here blocks. One thread uses it at a time, and for TLS's
// handshake that thread must block or ignore SIGPIPE.
class Stream {
 public:
  explicit Stream(Fd socket);
  Stream(Stream&& other) noexcept;
  Stream& operator=(Stream&& other) noexcept;
  ~Stream();

  const Fd& socket() const { return socket_; }
  Fd release_socket() && { return std::move(socket_); }

  // Both return the bytes moved. Fewer than asked for means that the socket must be waited on, or has failed.
  // A short write must be followed by one that starts with the bytes left over.
  size_t read(std::span<std::byte> into);
  // `zero_copy` may be given if the parts stay unchanged until they have been delivered.
  size_t write(std::span<const iovec> parts, ZeroCopy* zero_copy = nullptr);

  // The first error sticks. The peer's closing counts as one.
  bool failed() const { return !error_.empty(); }
  const std::string& error() const { return error_; }
  void fail(std::string why) { fail(Cause::kOther, std::move(why)); }
  // The received bytes failed a checksum. Without TLS the stream stays writable, to tell the peer so.
  void fail_as_damaged(std::string why) { fail(Cause::kDamaged, std::move(why)); }
  bool damaged() const { return cause_ == Cause::kDamaged; }
  bool ended_by_peer() const { return cause_ == Cause::kEndedByPeer; }
  proto::Failure failure() const { return {proto::Status::kPoolLost, error_, damaged()}; }

  // Switches to TLS 1.3 with a pre-shared key. Call finish_tls until it is true before any read or write. The
  // default is well inside AES-GCM's limit of 2^24.5 records under one key, which a job can reach in an hour.
  void start_tls(Side side, const proto::Bytes32& key, uint64_t records_per_key = uint64_t{1} << 22);
  bool finish_tls();
  bool tls_wants_write() const;
  bool encrypted() const { return tls_ != nullptr; }

 private:
  enum class Cause { kOther, kDamaged, kEndedByPeer };
  friend class Tls;

  void fail(Cause cause, std::string why);
  // `error` is an errno, or 0 if the peer has closed the connection.
  void fail_with(int error);
  size_t count_or_fail(ssize_t result);
  // On the socket itself.
  size_t receive(std::span<std::byte> into);
  size_t send(std::span<const std::byte> bytes);

  Fd socket_;
  std::unique_ptr<Tls> tls_;
  std::string error_;
  Cause cause_ = Cause::kOther;
};

}  // namespace allsum::net
