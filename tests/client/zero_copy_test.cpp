// Zero-copy sends on loopback, where the kernel lends pages while they queue and copies them on delivery.
#include "common/net/zero_copy.hpp"

#include <poll.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "common/net/clock.hpp"
#include "common/net/socket.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/reducer.hpp"
#include "tests/support/reference.hpp"

using namespace allsum;
using namespace std::chrono_literals;

namespace {

void await(const net::Fd& socket, short event) {
  pollfd entry{socket.get(), event, 0};
  REQUIRE(poll(&entry, 1, 60'000) == 1);
}

bool kernel_lends_pages() {
  const net::Fd probe(socket(AF_INET, SOCK_STREAM, 0));
  return net::set_option(probe, SOL_SOCKET, SO_ZEROCOPY, 1);
}

}  // namespace

TEST_CASE("what a caller writes to a recalled buffer never reaches the peer") {
  if (!kernel_lends_pages()) {
    std::puts("skipped: this kernel has no MSG_ZEROCOPY");
    std::exit(77);
  }
  const net::Fd listener = net::listen_on(net::resolve_numeric({"127.0.0.1", 0}).front());
  net::set_option(listener, SOL_SOCKET, SO_RCVBUF, 4096);
  net::Fd sender = net::start_connect(net::local_address(listener));
  await(listener, POLLIN);
  const net::Fd receiver = net::accept_from(listener);

  // The peer does not read, so most of this waits in the sender's queue.
  std::vector<char> buffer(48 << 10, 'a');
  iovec part{buffer.data(), buffer.size()};
  net::ZeroCopy zero_copy(sender, 1);
  REQUIRE(zero_copy.send({.msg_iov = &part, .msg_iovlen = 1}) > 16 << 10);
  REQUIRE(zero_copy.sends() == 1);
  CHECK_FALSE(zero_copy.await_return(net::now()));

  zero_copy.recall();
  CHECK(zero_copy.await_return(net::now() + 60s));
  sender = {};
  std::ranges::fill(buffer, 'b');

  std::string received;
  for (ssize_t bytes = 1; bytes > 0;) {
    await(receiver, POLLIN);
    std::array<char, 4096> piece{};
    bytes = recv(receiver.get(), piece.data(), piece.size(), 0);
    received.append(piece.data(), std::max<ssize_t>(bytes, 0));
  }
  CHECK(std::ranges::count(received, 'b') == 0);
}

TEST_CASE("a lane tries zero-copy sends, and stops where the kernel copies anyway") {
  const bool allowed = GENERATE(true, false);
  const test::ScopedEnvironment environment(
      {{"ALLSUM_LANES", "1"}, {"ALLSUM_NET_ZERO_COPY_BYTES", allowed ? "1K" : "0"}});
  test::Pool pool(1);
  test::Ranks ranks(pool.servers(), 2);
  constexpr size_t kCount = 50'000;
  std::vector<uint64_t> sends;
  for (uint32_t call = 0; call < 20; ++call) {
    auto buffers = reference::make_inputs(proto::Dtype::kInt32, 2, kCount, call);
    const reference::Bytes expected = reference::fold(proto::Dtype::kInt32, proto::Op::kSum, buffers);
    ranks.run([&](Communicator& comm, int rank) {
      comm.allreduce(buffers[rank].data(), buffers[rank].data(), kCount, ALLSUM_INT32, ALLSUM_SUM);
    });
    REQUIRE(std::ranges::count(buffers, expected) == 2);
    sends.push_back(ranks[0].counters().zero_copy_sends);
  }
  CHECK((sends[0] > 0) == (allowed && kernel_lends_pages()));
  CHECK(sends[19] == sends[10]);
}
