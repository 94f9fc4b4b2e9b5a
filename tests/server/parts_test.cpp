// Parts of the reducer, in cases that a job seldom brings about.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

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
  const auto result = server::Combiner(proto::complement_of({}, parts.size())).combine(parts, payload.data());
  REQUIRE(result.form == proto::Form::kFault);
  return proto::explain_fault({payload.data(), result.bytes}, parts.size(), {}).text;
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
