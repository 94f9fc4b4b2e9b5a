#include "common/net/stream.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "common/base/text.hpp"
#include "common/net/socket.hpp"
#include "common/net/tls.hpp"
#include "common/net/zero_copy.hpp"

namespace allsum::net {

Stream::Stream(Fd socket) : socket_(std::move(socket)) {}
Stream::Stream(Stream&& other) noexcept = default;
Stream& Stream::operator=(Stream&& other) noexcept = default;
Stream::~Stream() = default;

void Stream::fail(Cause cause, std::string why) {
  if (failed()) return;
  cause_ = cause;
  error_ = std::move(why);
}

void Stream::fail_with(int error) {
  fail(error == 0 || error == ECONNRESET || error == EPIPE ? Cause::kEndedByPeer : Cause::kOther,
       error == 0 ? "the connection was closed" : error_text(error));
}

size_t Stream::read(std::span<std::byte> into) {
  if (failed() || into.empty()) return 0;
  return tls_ ? tls_->read(*this, into) : receive(into);
}

size_t Stream::receive(std::span<std::byte> into) {
  const ssize_t result = recv(socket_.get(), into.data(), into.size(), 0);
  if (result == 0) fail_with(0);
  return count_or_fail(result);
}

size_t Stream::write(std::span<const iovec> parts, ZeroCopy* zero_copy) {
  if (failed() && (tls_ || !damaged())) return 0;
  if (tls_) return tls_->write(*this, parts);
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  return count_or_fail(zero_copy != nullptr ? zero_copy->send(message)
                                            : sendmsg(socket_.get(), &message, MSG_NOSIGNAL));
}

size_t Stream::send(std::span<const std::byte> bytes) {
  return count_or_fail(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

size_t Stream::count_or_fail(ssize_t result) {
  if (result >= 0) return static_cast<size_t>(result);
  if (errno != EAGAIN && errno != EINTR) fail_with(errno);
  return 0;
}

void Stream::start_tls(Side side, const proto::Bytes32& key, uint64_t records_per_key) {
  tls_ = std::make_unique<Tls>(*this, side, key, records_per_key);
}

bool Stream::finish_tls() { return !failed() && (!tls_ || tls_->finish_handshake(*this)); }

bool Stream::tls_wants_write() const { return tls_ && !failed() && tls_->wants_write(); }

}  // namespace allsum::net
