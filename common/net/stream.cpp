#include "common/net/stream.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "common/base/text.hpp"
#include "common/config/per_process.hpp"
#include "common/net/socket.hpp"
#include "common/net/zero_copy.hpp"

namespace allsum::net {
namespace {

// OpenSSL alone would make a system call for each record of 16 KiB.
constexpr long kTlsBufferBytes = 128 << 10;

BIO* buffered(const Fd& socket) {
  BIO* buffer = BIO_new(BIO_f_buffer());
  BIO* end = BIO_new_socket(socket.get(), BIO_NOCLOSE);
  if (buffer != nullptr && end != nullptr && BIO_set_buffer_size(buffer, kTlsBufferBytes) == 1) return BIO_push(buffer, end);
  BIO_free(buffer);
  BIO_free(end);
  return nullptr;
}

bool has_room(const Fd& socket) {
  pollfd entry{socket.get(), POLLOUT, 0};
  return poll(&entry, 1, 0) == 1;
}

unsigned give_key(SSL* ssl, unsigned char* key, unsigned room) {
  const auto& secret = *static_cast<const proto::Bytes32*>(SSL_get_app_data(ssl));
  if (room < secret.size()) return 0;
  std::memcpy(key, secret.data(), secret.size());
  return secret.size();
}

SSL_CTX* make_context() {
  SSL_CTX* context = SSL_CTX_new(TLS_method());
  if (context == nullptr) return nullptr;
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_psk_client_callback(context, [](SSL* ssl, const char*, char* identity, unsigned identity_room,
                                              unsigned char* key, unsigned room) {
    OPENSSL_strlcpy(identity, "allsum", identity_room);
    return give_key(ssl, key, room);
  });
  SSL_CTX_set_psk_server_callback(context, [](SSL* ssl, const char*, unsigned char* key, unsigned room) {
    return give_key(ssl, key, room);
  });
  return context;
}

SSL_CTX* shared_context() {
  static constinit config::PerProcess<SSL_CTX*> shared;
  const auto context = shared.lock();
  if (*context == nullptr) *context = make_context();
  return *context;
}

}  // namespace

struct Stream::Tls {
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl{nullptr, SSL_free};
  proto::Bytes32 key{};
  std::array<std::byte, SSL3_RT_MAX_PLAIN_LENGTH> record{};
  size_t unsent = 0;     // bytes of `record` that OpenSSL has taken on but not finished sending
  size_t held = 0;       // bytes that OpenSSL has taken and write() has not counted
  uint64_t records = 0;  // under the present key
  uint64_t records_per_key = 0;
};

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
  if (tls_) return read_tls(into);
  const ssize_t result = recv(socket_.get(), into.data(), into.size(), 0);
  if (result == 0) fail_with(0);
  return count_or_fail(result);
}

size_t Stream::write(std::span<const iovec> parts, ZeroCopy* zero_copy) {
  if (failed() && (tls_ || !damaged())) return 0;
  if (tls_) return write_tls(parts);
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  return count_or_fail(zero_copy != nullptr ? zero_copy->send(message)
                                            : sendmsg(socket_.get(), &message, MSG_NOSIGNAL));
}

size_t Stream::count_or_fail(ssize_t result) {
  if (result >= 0) return static_cast<size_t>(result);
  if (errno != EAGAIN && errno != EINTR) fail_with(errno);
  return 0;
}

void Stream::start_tls(Side side, const proto::Bytes32& key, uint64_t records_per_key) {
  SSL_CTX* const context = shared_context();
  tls_ = std::make_unique<Tls>();
  tls_->key = key;
  tls_->records_per_key = records_per_key;
  tls_->ssl.reset(context != nullptr ? SSL_new(context) : nullptr);
  SSL* ssl = tls_->ssl.get();
  BIO* bio = ssl != nullptr ? buffered(socket_) : nullptr;
  if (bio == nullptr) return fail("OpenSSL cannot set up TLS");
  SSL_set_bio(ssl, bio, bio);
  SSL_set_app_data(ssl, &tls_->key);
  if (side == Side::kReducer) return SSL_set_accept_state(ssl);
  SSL_set_connect_state(ssl);
  // No authority is trusted, so a peer that offers a certificate in place of the key is turned away.
  SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
}

bool Stream::finish_tls() {
  if (failed()) return false;
  if (!tls_) return true;
  ERR_clear_error();
  const int result = SSL_do_handshake(tls_->ssl.get());
  if (result != 1) check_tls(result);
  return result == 1;
}

bool Stream::tls_wants_write() const { return tls_ && !failed() && SSL_want_write(tls_->ssl.get()); }

size_t Stream::read_tls(std::span<std::byte> into) {
  ERR_clear_error();
  size_t total = 0;
  for (size_t bytes = 0; total < into.size(); total += bytes) {
    if (SSL_read_ex(tls_->ssl.get(), &into[total], into.size() - total, &bytes) != 1) {
      check_tls(0);
      break;
    }
  }
  return total;
}

size_t Stream::write_tls(std::span<const iovec> parts) {
  ERR_clear_error();
  size_t total = std::exchange(tls_->held, 0);
  while (!parts.empty() && parts[0].iov_len == 0) parts = parts.subspan(1);
  for (size_t offset = total; !parts.empty();) {
    // Headers and payloads share records. A retry gathers the same bytes again, as OpenSSL requires.
    const size_t most = tls_->unsent > 0 ? tls_->unsent : tls_->record.size();
    size_t size = 0;
    while (!parts.empty() && size < most) {
      const size_t bytes = std::min(parts[0].iov_len - offset, most - size);
      std::copy_n(static_cast<const std::byte*>(parts[0].iov_base) + offset, bytes, &tls_->record[size]);
      size += bytes;
      offset += bytes;
      if (offset == parts[0].iov_len) {
        parts = parts.subspan(1);
        offset = 0;
      }
    }
    if (size == 0) break;
    tls_->unsent = size;
    if (size_t written = 0; SSL_write_ex(tls_->ssl.get(), tls_->record.data(), size, &written) != 1) {
      check_tls(0);
      return total;
    }
    tls_->unsent = 0;
    total += size;
    ++tls_->records;
  }
  if (BIO* bio = SSL_get_wbio(tls_->ssl.get()); BIO_flush(bio) != 1) {
    if (!BIO_should_retry(bio)) fail_with(errno);
    // The last byte is not counted, so that the caller comes back when the socket has room.
    tls_->held = std::min<size_t>(total, 1);
    return total - tls_->held;
  }
  // The key changes only when the socket has room: OpenSSL reads nothing until it has sent the update, and the
  // peer may be waiting for us to read.
  if (tls_->records >= tls_->records_per_key && has_room(socket_)) {
    SSL_key_update(tls_->ssl.get(), SSL_KEY_UPDATE_NOT_REQUESTED);
    tls_->records = 0;
  }
  return total;
}

// The thread's error queue must have been empty before the call that gave `result`.
void Stream::check_tls(int result) {
  const int system_error = errno;
  const int error = SSL_get_error(tls_->ssl.get(), result);
  if (error == SSL_ERROR_SSL) {
    const char* reason = ERR_reason_error_string(ERR_peek_last_error());
    fail_as_damaged(
        cat("TLS found a bad checksum or record: ", reason != nullptr ? reason : "no reason given"));
  } else if (error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) {
    fail_with(error == SSL_ERROR_SYSCALL ? system_error : 0);
  }
}

}  // namespace allsum::net
