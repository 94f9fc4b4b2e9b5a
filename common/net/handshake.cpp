#include "common/net/handshake.hpp"

#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include <algorithm>
#include <iterator>
#include <stdexcept>

#include "common/base/random.hpp"
#include "common/base/text.hpp"

namespace allsum::net {
namespace {

std::string_view proof_purpose(Side side) { return side == Side::kWorker ? "worker proof" : "reducer proof"; }

std::string describe_versions(const proto::Open& open) {
  const std::string workers = open.oldest_version == open.newest_version
                                  ? cat("version ", open.newest_version)
                                  : cat("versions ", open.oldest_version, " to ", open.newest_version);
  return cat("the worker speaks protocol ", workers, ", and the reducer version ", proto::kVersion,
             "; upgrade allsum on the ", open.newest_version < proto::kVersion ? "workers" : "reducers");
}

}  // namespace

void initialise_openssl() { OPENSSL_init_crypto(OPENSSL_INIT_LOAD_CONFIG, nullptr); }

Handshake::Handshake(Side side, Credentials credentials, proto::ReducerId reducer)
    : side_(side),
      credentials_(std::move(credentials)),
      reducer_(reducer),
      stage_(side == Side::kWorker ? Stage::kStart : Stage::kAwaitOpen) {}

bool Handshake::advance(Channel& channel) {
  if (stage_ == Stage::kStart) {
    encrypts_ = credentials_.encrypt;
    send_opening(channel, proto::Open{.features = own_features(), .nonce = random_value<proto::Bytes32>()});
    stage_ = Stage::kAwaitChallenge;
  }
  while (stage_ < Stage::kProven) {
    const auto message = channel.receive();
    if (!message) break;
    on_message(channel, *message);
  }
  channel.flush();
  if (stage_ == Stage::kProven && !channel.has_unsent()) {
    channel.trust_peer();
    if (encrypts_) channel.stream().start_tls(side_, sign("tls key"));
    stage_ = Stage::kSecuring;
  }
  return stage_ == Stage::kSecuring && channel.stream().finish_tls();
}

void Handshake::on_message(Channel& channel, const proto::Message& message) {
  const auto* open = std::get_if<proto::Open>(&message);
  const auto* challenge = std::get_if<proto::Challenge>(&message);
  const auto* proof = std::get_if<proto::Proof>(&message);
  const auto* refusal = std::get_if<proto::Refusal>(&message);
  if (open != nullptr && stage_ == Stage::kAwaitOpen) return on_open(channel, *open);
  if (challenge != nullptr && stage_ == Stage::kAwaitChallenge) return on_challenge(channel, *challenge);
  if (proof != nullptr && stage_ == Stage::kAwaitProof) return on_proof(channel, *proof);
  if (refusal != nullptr && side_ == Side::kWorker) return refuse(channel, printable(refusal->reason));
  channel.stream().fail("the peer does not follow allsum's handshake");
}

void Handshake::on_open(Channel& channel, const proto::Open& open) {
  const bool is_allsum = open.magic == proto::kMagic;
  // If the checksum is bad, the version fields may be what was damaged. The refusal says so: a worker of this
  // version then dials again, and a worker of another version prints the reason.
  if (is_allsum && (open.oldest_version > proto::kVersion || open.newest_version < proto::kVersion))
    return refuse(channel, describe_versions(open), !open.is_verified);
  if (!open.is_verified) return channel.stream().fail_as_damaged("its first message has a bad checksum");
  if (!is_allsum) return channel.stream().fail("the peer does not follow allsum's handshake");
  const bool worker_has_token = (open.features & proto::kHasToken) != 0;
  if (worker_has_token == credentials_.token.empty()) {
    return refuse(channel,
                  worker_has_token
                      ? "the worker has a token and the reducer has none; give both the same ALLSUM_TOKEN"
                      : "the reducer needs a token; set ALLSUM_TOKEN or ALLSUM_TOKEN_FILE");
  }
  encrypts_ = (open.features & proto::kEncrypts) != 0;
  if (credentials_.encrypt && !encrypts_) {
    return refuse(channel, "the reducer requires encryption; set ALLSUM_ENCRYPT=1");
  }
  note_opening(channel);
  send_opening(channel, proto::Challenge{.features = own_features() | proto::kEncrypts,
                                         .nonce = random_value<proto::Bytes32>(),
                                         .reducer = reducer_});
  stage_ = Stage::kAwaitProof;
}

void Handshake::on_challenge(Channel& channel, const proto::Challenge& challenge) {
  if (challenge.version != proto::kVersion) {
    return refuse(channel,
                  cat("the reducer chose protocol version ", challenge.version, ", not ", proto::kVersion));
  }
  reducer_ = challenge.reducer;
  note_opening(channel);
  channel.send(proto::Proof{sign(proof_purpose(side_))});
  stage_ = Stage::kAwaitProof;
}

void Handshake::on_proof(Channel& channel, const proto::Proof& proof) {
  const proto::Bytes32 expected =
      sign(proof_purpose(side_ == Side::kWorker ? Side::kReducer : Side::kWorker));
  if (CRYPTO_memcmp(expected.data(), proof.mac.data(), expected.size()) != 0) {
    return refuse(channel,
                  "wrong token: the worker's ALLSUM_TOKEN or ALLSUM_TOKEN_FILE is not the reducer's");
  }
  if (side_ == Side::kReducer) channel.send(proto::Proof{sign(proof_purpose(side_))});
  stage_ = Stage::kProven;
}

void Handshake::send_opening(Channel& channel, const proto::Message& message) {
  proto::encode(message, transcript_);
  channel.send(message);
}

void Handshake::note_opening(const Channel& channel) {
  std::ranges::copy(channel.received_frame(), std::back_inserter(transcript_));
}

void Handshake::refuse(Channel& channel, const std::string& reason, bool may_be_damage) {
  if (side_ == Side::kReducer) channel.send(proto::Refusal{proto::Status::kRefused, reason, may_be_damage});
  refused_ = true;
  channel.stream().fail(reason);
}

uint64_t Handshake::own_features() const {
  return (credentials_.token.empty() ? 0 : proto::kHasToken) | (credentials_.encrypt ? proto::kEncrypts : 0);
}

// The MAC covers Open and Challenge, so a man in the middle can neither replay a proof nor turn TLS off.
proto::Bytes32 Handshake::sign(std::string_view purpose) const {
  const auto label = std::as_bytes(std::span(purpose));
  std::vector<std::byte> transcript(label.begin(), label.end());
  transcript.insert(transcript.end(), transcript_.begin(), transcript_.end());
  proto::Bytes32 mac{};
  if (HMAC(EVP_sha256(), credentials_.token.data(), static_cast<int>(credentials_.token.size()),
           reinterpret_cast<const unsigned char*>(transcript.data()), transcript.size(), mac.data(),
           nullptr) == nullptr) {
    throw std::runtime_error("OpenSSL cannot compute HMAC-SHA256");
  }
  return mac;
}

}  // namespace allsum::net
