#include "common/net/tls.hpp"

#include <openssl/err.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string_view>
#include <utility>

#include "common/base/text.hpp"
#include "common/config/per_process.hpp"

namespace allsum::net {
namespace {

using RecordType = RecordCipher::Type;

constexpr size_t kRecordsPerSend = 8;
constexpr size_t kSharedBytes = 16 * RecordCipher::kLargestRecord;
constexpr std::array kKeyUpdate{std::byte{24}, std::byte{0}, std::byte{0}, std::byte{1}, std::byte{0}};
constexpr std::array kBadRecordAlert{std::byte{2}, std::byte{20}};

// Records on their way. All of a thread's connections use the same memory, so that it stays in cache.
std::byte* shared_records() {
  thread_local const auto memory = std::make_unique_for_overwrite<std::byte[]>(kSharedBytes);
  return memory.get();
}

// Moves what fits from the front of `from` to that of `into`, and shortens both.
void move_front(std::vector<std::byte>& from, std::span<std::byte>& into) {
  const size_t bytes = std::min(from.size(), into.size());
  std::copy_n(from.begin(), bytes, into.begin());
  from.erase(from.begin(), from.begin() + static_cast<ptrdiff_t>(bytes));
  into = into.subspan(bytes);
}

// The bytes of a list of parts, from the front.
class PartReader {
 public:
  explicit PartReader(std::span<const iovec> parts) : parts_(parts) {
    for (const iovec& part : parts) left_ += part.iov_len;
  }

  size_t left() const { return left_; }
  // At least one byte and at most `most`, neither of which may be 0.
  std::span<const std::byte> take(size_t most) {
    for (; offset_ == parts_[0].iov_len; offset_ = 0) parts_ = parts_.subspan(1);
    const std::span piece(static_cast<const std::byte*>(parts_[0].iov_base) + offset_,
                          std::min(most, parts_[0].iov_len - offset_));
    offset_ += piece.size();
    left_ -= piece.size();
    return piece;
  }

 private:
  std::span<const iovec> parts_;
  size_t offset_ = 0;
  size_t left_ = 0;
};

}  // namespace

SSL_CTX* Tls::make_context() {
  static constexpr auto kGiveKey = [](SSL* ssl, const char* /*identity*/, unsigned char* key,
                                      unsigned room) -> unsigned {
    const proto::Bytes32& ours = static_cast<const Tls*>(SSL_get_app_data(ssl))->key_;
    if (room < ours.size()) return 0;
    std::ranges::copy(ours, key);
    return sizeof ours;
  };
  SSL_CTX* context = SSL_CTX_new(TLS_method());
  if (context == nullptr) return nullptr;
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_keylog_callback(context, take_secret);
  SSL_CTX_set_psk_server_callback(context, kGiveKey);
  SSL_CTX_set_psk_client_callback(context, [](SSL* ssl, const char*, char* identity, unsigned identity_room,
                                              unsigned char* key, unsigned room) {
    OPENSSL_strlcpy(identity, "allsum", identity_room);
    return kGiveKey(ssl, identity, key, room);
  });
  return context;
}

// The key log is libssl's only way to hand over traffic secrets. Its lines are "LABEL CLIENT_RANDOM SECRET".
void Tls::take_secret(const SSL* ssl, const char* line) {
  const std::string_view text(line);
  const bool is_servers = text.starts_with("SERVER_TRAFFIC_SECRET_0 ");
  if (!is_servers && !text.starts_with("CLIENT_TRAFFIC_SECRET_0 ")) return;
  proto::Bytes32 secret{};
  size_t bytes = 0;
  if (OPENSSL_hexstr2buf_ex(secret.data(), secret.size(), &bytes, line + text.rfind(' ') + 1, '\0') != 1 ||
      bytes != secret.size()) {
    return;
  }
  Tls& tls = *static_cast<Tls*>(SSL_get_app_data(ssl));
  (is_servers == (SSL_is_server(ssl) == 1) ? tls.our_secret_ : tls.their_secret_) = secret;
}

Tls::Tls(Stream& stream, Side side, const proto::Bytes32& key, uint64_t records_per_key)
    : key_(key), records_per_key_(records_per_key) {
  static constinit config::PerProcess<SSL_CTX*> shared;
  const auto context = shared.lock();
  if (*context == nullptr) *context = make_context();
  if (*context != nullptr) ssl_.reset(SSL_new(*context));
  if (!ssl_ || SSL_set_fd(ssl_.get(), stream.socket().get()) != 1) {
    stream.fail("OpenSSL cannot set up TLS");
    return;
  }
  SSL_set_app_data(ssl_.get(), this);
  if (side == Side::kReducer) {
    SSL_set_accept_state(ssl_.get());
    return;
  }
  SSL_set_connect_state(ssl_.get());
  // No authority is trusted, so a peer that offers a certificate in place of the key is turned away.
  SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
}

bool Tls::finish_handshake(Stream& stream) {
  if (!ssl_) return true;
  ERR_clear_error();  // what other code left on the thread would be taken for this connection's
  const int result = SSL_do_handshake(ssl_.get());
  const int system_error = errno;
  const int error = SSL_get_error(ssl_.get(), result);
  if (error == SSL_ERROR_NONE && our_secret_ && their_secret_) {
    sealer_.emplace(RecordCipher::Direction::kSealing, *std::exchange(our_secret_, std::nullopt));
    opener_.emplace(RecordCipher::Direction::kOpening, *std::exchange(their_secret_, std::nullopt));
    ssl_.reset();
  } else if (error == SSL_ERROR_NONE || error == SSL_ERROR_SSL) {
    const char* reason = ERR_reason_error_string(ERR_peek_last_error());
    stream.fail_as_damaged(
        cat("TLS found a bad checksum or record: ", reason != nullptr ? reason : "no reason given"));
  } else if (error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) {
    stream.fail_with(error == SSL_ERROR_SYSCALL ? system_error : 0);
  }
  return !ssl_;
}

size_t Tls::read(Stream& stream, std::span<std::byte> into) {
  const size_t room = into.size();
  move_front(unread_, into);
  std::byte* const shared = shared_records();
  std::ranges::copy(unopened_, shared);
  std::span<const std::byte> records(shared, unopened_.size());
  open_records(stream, records, into);
  for (bool has_more = true; has_more && !into.empty() && !stream.failed();) {
    std::copy(records.begin(), records.end(), shared);
    // Little more is taken than the caller has room for, since the rest has to be kept.
    const size_t wanted =
        std::min(std::max(into.size(), RecordCipher::kLargestRecord), kSharedBytes - records.size());
    const size_t bytes = stream.receive({shared + records.size(), wanted});
    has_more = bytes == wanted;
    records = {shared, records.size() + bytes};
    open_records(stream, records, into);
  }
  unopened_.assign(records.begin(), records.end());
  return room - into.size();
}

void Tls::open_records(Stream& stream, std::span<const std::byte>& records, std::span<std::byte>& into) {
  while (!into.empty() && records.size() >= RecordCipher::kHeaderBytes && !stream.failed()) {
    const std::optional<size_t> bytes = RecordCipher::record_bytes(records.data());
    if (!bytes) return reject_record(stream);
    if (records.size() < *bytes) return;

    const size_t content_bytes = *bytes - RecordCipher::kOverhead;
    if (content_bytes > into.size()) unread_.resize(content_bytes);
    const std::span<std::byte> content = unread_.empty() ? into.first(content_bytes) : std::span(unread_);
    const std::optional<RecordType> type = opener_->open(records.first(*bytes), content.data());
    records = records.subspan(*bytes);
    if (type == RecordType::kData) {
      unread_.empty() ? void(into = into.subspan(content_bytes)) : move_front(unread_, into);
      continue;
    }
    const bool is_key_update = type == RecordType::kHandshake && std::ranges::equal(content, kKeyUpdate);
    unread_.clear();
    if (type == RecordType::kAlert)
      return stream.fail_as_damaged("TLS found a bad checksum or record at the other end");
    is_key_update ? opener_->update_key() : reject_record(stream);
  }
}

// The alert tells the peer that a new connection is worth a try. It goes only if the socket has room.
void Tls::reject_record(Stream& stream) {
  stream.fail_as_damaged("TLS found a bad checksum or record");
  std::array<std::byte, kBadRecordAlert.size() + RecordCipher::kOverhead> alert{};
  seal(RecordType::kAlert, kBadRecordAlert, alert.data());
  if (send_rest(stream)) send(stream, alert);
}

size_t Tls::write(Stream& stream, std::span<const iovec> parts) {
  if (!send_rest(stream)) return 0;
  PartReader content(parts);
  const size_t total = content.left();
  if (total > 0 && std::exchange(uncounted_, 0) > 0) content.take(1);
  while (content.left() > 0) {
    std::byte* const shared = shared_records();
    std::byte* end = shared;
    for (size_t record = 0; record < kRecordsPerSend && content.left() > 0; ++record) {
      if (sealer_->records() >= records_per_key_) {
        end = seal(RecordType::kHandshake, kKeyUpdate, end);
        sealer_->update_key();
      }
      const size_t left_after = content.left() - std::min(content.left(), RecordCipher::kMostContent);
      end = sealer_->begin(content.left() - left_after, end);
      while (content.left() > left_after)
        end = sealer_->append(content.take(content.left() - left_after), end);
      end = sealer_->finish(RecordType::kData, end);
    }
    if (!send(stream, {shared, end})) {
      // The last byte is not counted, so that the caller comes back when the socket has room.
      uncounted_ = 1;
      break;
    }
  }
  return total - content.left() - std::min(total, uncounted_);
}

std::byte* Tls::seal(RecordType type, std::span<const std::byte> content, std::byte* out) {
  return sealer_->finish(type, sealer_->append(content, sealer_->begin(content.size(), out)));
}

bool Tls::send(Stream& stream, std::span<const std::byte> records) {
  const std::span rest = records.subspan(stream.send(records));
  unsent_.assign(rest.begin(), rest.end());
  return rest.empty();
}

bool Tls::send_rest(Stream& stream) {
  if (!unsent_.empty())
    unsent_.erase(unsent_.begin(), unsent_.begin() + static_cast<ptrdiff_t>(stream.send(unsent_)));
  return unsent_.empty();
}

}  // namespace allsum::net
