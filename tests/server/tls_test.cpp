// A Stream's TLS, against itself and against OpenSSL's own records.
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <array>
#include <random>

#include "common/net/stream.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;

namespace {

std::array<int, 2> socket_pair() {
  std::array<int, 2> sockets{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()) == 0);
  return sockets;
}

// Two ends of a TLS connection that change their keys after every record.
std::vector<net::Stream> tls_pair() {
  const std::array<int, 2> sockets = socket_pair();
  std::vector<net::Stream> ends;
  ends.emplace_back(net::Fd(sockets[0])).start_tls(net::Side::kWorker, {7}, 1);
  ends.emplace_back(net::Fd(sockets[1])).start_tls(net::Side::kReducer, {7}, 1);
  for (int turn = 0; turn < 3; ++turn) {
    for (net::Stream& end : ends) end.finish_tls();
  }
  for (net::Stream& end : ends) REQUIRE(end.finish_tls());
  return ends;
}

size_t say(net::Stream& stream, std::string_view text) {
  const iovec part{const_cast<char*>(text.data()), text.size()};
  return stream.write({&part, 1});
}

std::string hear(net::Stream& stream, size_t most) {
  std::string text(most, '\0');
  text.resize(stream.read(std::as_writable_bytes(std::span(text))));
  return text;
}

std::string numbers(size_t bytes) {
  std::string text;
  for (int number = 0; text.size() < bytes; ++number) text += std::to_string(number);
  return text.substr(0, bytes);
}

// A worker's Stream, and a server that is all libssl.
struct OpenSslPeer {
  OpenSslPeer() {
    SSL_CTX_set_num_tickets(context.get(), 0);
    SSL_CTX_set_ciphersuites(context.get(), "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_psk_server_callback(context.get(), [](SSL*, const char*, unsigned char* key, unsigned) {
      std::ranges::copy(proto::Bytes32{7}, key);
      return 32U;
    });
    ssl.reset(SSL_new(context.get()));
    SSL_set_fd(ssl.get(), theirs.get());
    ours.start_tls(net::Side::kWorker, {7}, 3);
    for (int turn = 0; turn < 3; ++turn) {
      ours.finish_tls();
      SSL_accept(ssl.get());
    }
    REQUIRE((ours.finish_tls() && SSL_is_init_finished(ssl.get())));
  }

  std::string read(size_t bytes) const {
    std::string text(bytes, '\0');
    size_t total = 0;
    for (size_t more = 0; total < bytes && SSL_read_ex(ssl.get(), &text[total], bytes - total, &more) == 1;)
      total += more;
    return text.substr(0, total);
  }

  std::array<int, 2> sockets = socket_pair();
  net::Stream ours{net::Fd(sockets[0])};
  net::Fd theirs{sockets[1]};
  std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context{SSL_CTX_new(TLS_method()), SSL_CTX_free};
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl{nullptr, SSL_free};
};

}  // namespace

TEST_CASE("TLS changes its keys in both directions, and reads while it cannot write") {
  std::vector<net::Stream> ends = tls_pair();
  const std::string text = numbers(4 << 20);
  std::array<size_t, 2> sent = {say(ends[0], text), 0};
  REQUIRE(sent[0] < text.size());
  sent[1] = say(ends[1], text.substr(0, 5));
  std::array<std::string, 2> heard = {hear(ends[0], 100), ""};
  CHECK(heard[0] == text.substr(0, 5));

  for (int turn = 0; turn < 1000; ++turn) {
    for (const size_t end : {0, 1}) {
      sent[end] += say(ends[end], std::string_view(text).substr(sent[end]));
      heard[end] += hear(ends[end], 50'000);
    }
  }
  CHECK((heard[0] == text && heard[1] == text));
}

TEST_CASE("TLS records and key updates are those of OpenSSL, whatever the pieces") {
  OpenSslPeer peer;
  std::mt19937 random(1);
  for (int turn = 0; turn < 300; ++turn) {
    std::string text = numbers(1 + random() % (turn % 2 == 0 ? 40 : 50'000));
    const size_t cut = random() % (text.size() + 1);
    const std::array<iovec, 3> parts{
        {{text.data(), cut}, {nullptr, 0}, {text.data() + cut, text.size() - cut}}};
    REQUIRE(peer.ours.write(parts) == text.size());
    REQUIRE(peer.read(text.size()) == text);

    if (turn % 7 == 0) SSL_key_update(peer.ssl.get(), SSL_KEY_UPDATE_NOT_REQUESTED);
    REQUIRE(SSL_write(peer.ssl.get(), text.data(), static_cast<int>(text.size())) > 0);
    std::string heard;
    for (int read = 0; read < 1000 && heard.size() < text.size(); ++read)
      heard += hear(peer.ours, 1 + random() % (random() % 2 == 0 ? 8 : 30'000));
    REQUIRE(heard == text);
  }
}

TEST_CASE("no changed, repeated or swapped TLS record is read, and the peer is told") {
  constexpr size_t kRecordBytes = 5 + 22;
  for (size_t change = 0; change < kRecordBytes + 2; ++change) {
    CAPTURE(change);
    OpenSslPeer peer;
    SSL_write(peer.ssl.get(), "first", 5);
    SSL_write(peer.ssl.get(), "later", 5);
    std::string wire(2 * kRecordBytes, '\0');
    REQUIRE(recv(peer.sockets[0], wire.data(), wire.size(), 0) == 2 * kRecordBytes);
    const std::string first = wire.substr(0, kRecordBytes);
    const bool is_repeated = change == kRecordBytes;
    if (change < kRecordBytes) {
      wire[change] ^= 1;
    } else {
      wire = is_repeated ? first : wire.substr(kRecordBytes);
      wire += first;
    }
    wire.resize(1000);  // a record whose length has grown must be complete
    REQUIRE(send(peer.sockets[1], wire.data(), wire.size(), 0) == 1000);

    CHECK(hear(peer.ours, 100) == (is_repeated ? "first" : ""));
    CHECK(peer.ours.damaged());
    ERR_clear_error();
    CHECK(peer.read(1).empty());
    CHECK(ERR_GET_REASON(ERR_get_error()) == SSL_R_SSLV3_ALERT_BAD_RECORD_MAC);
  }
}

TEST_CASE("an error that OpenSSL left on the thread is not taken for the connection's") {
  const std::array<int, 2> sockets = socket_pair();
  const net::Fd silent(sockets[1]);
  net::Stream stream{net::Fd(sockets[0])};
  stream.start_tls(net::Side::kWorker, {7});
  ERR_raise(ERR_LIB_USER, ERR_R_INTERNAL_ERROR);
  CHECK_FALSE(stream.finish_tls());
  CHECK(stream.error().empty());
}
