#include "common/net/record_cipher.hpp"

#include <openssl/hmac.h>

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace allsum::net {
namespace {

constexpr uint8_t kKeyBytes = 16;
constexpr std::array kRecordStart{std::byte{23}, std::byte{3}, std::byte{3}};

void require_openssl(bool has_worked) {
  if (!has_worked) throw std::runtime_error("OpenSSL cannot run AES-128-GCM or HMAC-SHA256");
}

// HKDF-Expand-Label with no context. Its first `bytes` count, and one block of the HMAC covers them.
proto::Bytes32 expand_label(const proto::Bytes32& secret, std::string_view label, uint8_t bytes) {
  std::vector<uint8_t> info{0, bytes, static_cast<uint8_t>(label.size())};
  for (const char letter : label) info.push_back(static_cast<uint8_t>(letter));
  info.push_back(0);
  info.push_back(1);
  proto::Bytes32 result{};
  require_openssl(HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()), info.data(), info.size(),
                       result.data(), nullptr) != nullptr);
  return result;
}

}  // namespace

std::optional<size_t> RecordCipher::record_bytes(const std::byte* header) {
  const size_t bytes =
      kHeaderBytes + (std::to_integer<size_t>(header[3]) << 8 | std::to_integer<size_t>(header[4]));
  if (!std::equal(kRecordStart.begin(), kRecordStart.end(), header) || bytes < kOverhead ||
      bytes > kLargestRecord)
    return std::nullopt;
  return bytes;
}

RecordCipher::RecordCipher(Direction direction, const proto::Bytes32& traffic_secret)
    : direction_(direction), secret_(traffic_secret), context_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free) {
  require_openssl(context_ != nullptr);
  derive_key();
}

void RecordCipher::update_key() {
  secret_ = expand_label(secret_, "tls13 traffic upd", sizeof secret_);
  derive_key();
}

void RecordCipher::derive_key() {
  const proto::Bytes32 key = expand_label(secret_, "tls13 key", kKeyBytes);
  require_openssl(EVP_CipherInit_ex(context_.get(), EVP_aes_128_gcm(), nullptr, key.data(), nullptr,
                                    direction_ == Direction::kSealing ? 1 : 0) == 1);
  std::copy_n(expand_label(secret_, "tls13 iv", sizeof iv_).begin(), iv_.size(), iv_.begin());
  sequence_ = 0;
}

void RecordCipher::start_record(const std::byte* header) {
  std::array nonce = iv_;
  for (size_t i = 0; i < sizeof sequence_; ++i)
    nonce[nonce.size() - 1 - i] ^= static_cast<uint8_t>(sequence_ >> 8 * i);
  ++sequence_;
  int ignored = 0;
  require_openssl(EVP_CipherInit_ex(context_.get(), nullptr, nullptr, nullptr, nonce.data(), -1) == 1 &&
                  EVP_CipherUpdate(context_.get(), nullptr, &ignored,
                                   reinterpret_cast<const uint8_t*>(header), kHeaderBytes) == 1);
}

std::byte* RecordCipher::begin(size_t content_bytes, std::byte* out) {
  const size_t length = content_bytes + kOverhead - kHeaderBytes;
  std::ranges::copy(kRecordStart, out);
  out[3] = static_cast<std::byte>(length >> 8);
  out[4] = static_cast<std::byte>(length);
  start_record(out);
  return out + kHeaderBytes;
}

std::byte* RecordCipher::append(std::span<const std::byte> content, std::byte* out) {
  int written = 0;
  require_openssl(content.empty() ||
                  EVP_CipherUpdate(context_.get(), reinterpret_cast<uint8_t*>(out), &written,
                                   reinterpret_cast<const uint8_t*>(content.data()),
                                   static_cast<int>(content.size())) == 1);
  return out + written;
}

std::byte* RecordCipher::finish(Type type, std::byte* out) {
  out = append(std::as_bytes(std::span(&type, 1)), out);
  int ignored = 0;
  require_openssl(EVP_CipherFinal_ex(context_.get(), reinterpret_cast<uint8_t*>(out), &ignored) == 1 &&
                  EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_GET_TAG, kTagBytes, out) == 1);
  return out + kTagBytes;
}

std::optional<RecordCipher::Type> RecordCipher::open(std::span<const std::byte> record, std::byte* out) {
  start_record(record.data());
  const std::span body = record.subspan(kHeaderBytes, record.size() - kHeaderBytes - kTagBytes);
  std::byte type{};
  append(body.first(body.size() - 1), out);
  append(body.last(1), &type);
  require_openssl(EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_SET_TAG, kTagBytes,
                                      const_cast<std::byte*>(record.last(kTagBytes).data())) == 1);
  int ignored = 0;
  if (EVP_CipherFinal_ex(context_.get(), reinterpret_cast<uint8_t*>(out), &ignored) != 1) return std::nullopt;
  return static_cast<Type>(type);
}

}  // namespace allsum::net
