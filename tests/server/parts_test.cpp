// Parts of the reducer, in cases that a job seldom brings about.
#include <openssl/err.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "common/net/stream.hpp"
#include "proto/disagreement.hpp"
#include "proto/limits.hpp"
#include "server/core/combine.hpp"
#include "server/runtime/acceptor.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/process.hpp"

using namespace allsum;

namespace {

std::atomic<int> next_accept_error = 0;

// Each header is one rank's, and has no blocks.
std::string fault_for(const std::vector<proto::ChunkHeader>& headers) {
  std::vector<proto::ChunkReader> parts;
  for (proto::ChunkHeader header : headers) {
    seal(header, nullptr);
    proto::ChunkReader& part = parts.emplace_back(headers.size(), 1024, 0);
    std::memcpy(part.room().data(), &header, sizeof header);
    part.filled(sizeof header);
  }
  std::vector<std::byte> payload(proto::kMaxText);
  const auto result = server::Combiner(parts.size()).combine(parts, payload.data());
  REQUIRE(result.form == proto::Form::kFault);
  return proto::explain_fault({payload.data(), result.bytes}, parts.size(), {}).text;
}

// Two ends of a TLS connection that change their keys after every record.
std::vector<net::Stream> tls_pair() {
  std::array<int, 2> sockets{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()) == 0);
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

}  // namespace

// Takes the place of the C library's.
extern "C" int accept4(int fd, sockaddr* addr, socklen_t* addr_len, int flags) {
  errno = next_accept_error.exchange(0);
  return errno != 0 ? -1 : static_cast<int>(syscall(SYS_accept4, fd, addr, addr_len, flags));
}

TEST_CASE("a disagreement shows what differs, also where the calls read the same") {
  proto::ChunkHeader first{5, {.number = 3, .count = 900}, 64, proto::Form::kInput};
  proto::ChunkHeader second = first;
  SECTION("the chunk") {
    second.chunk = 6;
    CHECK(fault_for({first, second}) ==
          "the ranks disagree on call 3: rank 0 asked for all-reduce (sum) of 900 int8 and sent chunk 5 (64 "
          "bytes); rank 1 asked for all-reduce (sum) of 900 int8 and sent chunk 6 (64 bytes)");
  }
  SECTION("the call's number") {
    first.call.number = 4;
    CHECK(
        fault_for({first, second}) ==
        "the ranks disagree on call 3: rank 0 asked for all-reduce (sum) of 900 int8 in call 4; rank 1 asked "
        "for all-reduce (sum) of 900 int8");
  }
  SECTION("the part") {
    first.call.kind = second.call.kind = proto::Kind::kReduceScatter;
    second.call.root = 1;
    CHECK_THAT(fault_for({first, second}), Has("(64 bytes of rank 0's part);") && Has("of rank 1's part)"));
  }
}

TEST_CASE("one caller's network error does not get the next one turned away") {
  net::Fd listener = net::listen_on(net::resolve_numeric({"127.0.0.1", 0}).at(0));
  const net::Fd caller = net::start_connect(net::local_address(listener));
  std::atomic<int> served = 0;
  std::atomic<int> rejected = 0;
  server::EventLoop loop("test");
  server::Acceptor acceptor(
      loop, std::move(listener), 4, [&](net::Fd, server::Acceptor::PendingSlot&) { ++served; },
      [&](net::Fd) { ++rejected; });
  next_accept_error = EHOSTUNREACH;
  loop.spawn([&] { acceptor.run(); });
  CHECK_NOTHROW(test::wait_until("the caller to be accepted", [&] { return served + rejected > 0; }));
  loop.stop();
  CHECK(next_accept_error == 0);
  CHECK(rejected == 0);
}

TEST_CASE("TLS changes its keys in both directions, and reads while it cannot write") {
  std::vector<net::Stream> ends = tls_pair();
  std::string text;
  for (int number = 0; text.size() < 4 << 20; ++number) text += std::to_string(number);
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

TEST_CASE("an error that OpenSSL left on the thread is not taken for the connection's") {
  std::vector<net::Stream> ends = tls_pair();
  ERR_raise(ERR_LIB_USER, ERR_R_INTERNAL_ERROR);
  CHECK(hear(ends[0], 100).empty());
  CHECK(ends[0].error().empty());
}
