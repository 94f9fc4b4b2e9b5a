// Fast Socket. What each scenario does and checks is in driver/net_scenarios.cpp.
#include <algorithm>
#include <csignal>
#include <numeric>

#include "tests/nccl/ranks.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/reducer.hpp"

namespace allsum::test {
namespace {

// By default a long message goes direct too if the machine is fast enough.
const Environment::value_type kAlwaysSpread = {"ALLSUM_NET_DIRECT_BYTES", "16K"};

const std::vector<std::string> kMixedMessages = {"messages", "150", "0",     "1",   "8",
                                                 "2048",     "16K", "16385", "40K", "200001"};

TEST_CASE("messages of every size arrive whole and in order") {
  DriverRanks(3, kMixedMessages, {each_abi(), each_threading()}).succeed();
}

TEST_CASE("nodes need not agree on settings") {
  const Environment last_rank_only = GENERATE(
      Environment{
          {"ALLSUM_NET_SOCKETS", "1"}, {"ALLSUM_NET_THREADS", "1"}, {"ALLSUM_NET_DIRECT_BYTES", "1M"}},
      Environment{
          {"ALLSUM_NET_SOCKETS", "16"}, {"ALLSUM_NET_THREADS", "5"}, {"ALLSUM_NET_DIRECT_BYTES", "0"}},
      Environment{{"ALLSUM_NET_THREADS", "0"}, kAlwaysSpread, {"DRIVER_ABI", "7"}});
  DriverRanks(2, kMixedMessages, {}, last_rank_only).succeed();
}

TEST_CASE("short writes lose nothing") {
  DriverRanks(2, kMixedMessages, {{"DRIVER_KERNEL", "trickle"}, each_threading()}).succeed();
}

TEST_CASE("a ring all-reduce is exact, also after the library is closed and opened again") {
  DriverRanks(3, {"ring", "1", "1000", "2000003"}, {each_abi(), each_threading()}).succeed();
}

TEST_CASE("several communicators in a process connect and close while others carry messages") {
  DriverRanks(1, {"communicators", "3"}, {each_abi(), {"ALLSUM_NET_THREADS", "2"}}).succeed();
}

// ThreadSanitizer does not allow new threads in the child of a process that has several.
#ifndef __SANITIZE_THREAD__
TEST_CASE("a forked child gets helper threads of its own") {
  DriverRanks(1, {"forked-child"}, {each_abi(), {"ALLSUM_NET_THREADS", "1"}}).succeed();
}
#endif

TEST_CASE("the counters show each mechanism") {
  DriverRanks ranks(1, {"messages", "4", "0", "100", "1M", "1M"}, {kAlwaysSpread, each_threading()});
  ranks.succeed();
  const auto bytes = ranks.counters("bytes_by_socket");
  CHECK(bytes.size() == 4);
  CHECK(std::ranges::min(bytes) > 0);
  CHECK(std::accumulate(bytes.begin(), bytes.end(), uint64_t{0}) == 2 << 20);
  CHECK(ranks.counter("spread_messages") == 2);
  CHECK(ranks.counter("direct_messages") == 2);
  CHECK(ranks.counter("zero_copy_sends") > 0);
  CHECK(ranks.counter("zero_copy_confirmed") == ranks.counter("zero_copy_sends"));
  CHECK(ranks.counter("busy_polls") > 0);
}

TEST_CASE("zero-copy, direct messages and busy polling can be switched off") {
  DriverRanks ranks(
      1, {"messages", "4", "1M", "100", "200", "64K"},
      {{"ALLSUM_NET_ZERO_COPY_BYTES", "0"}, {"ALLSUM_NET_DIRECT_BYTES", "0"}, {"ALLSUM_NET_BUSY_POLL", "0"}});
  ranks.succeed();
  for (const char* name : {"direct_messages", "zero_copy_sends", "busy_polls"})
    CHECK(ranks.counter(name) == 0);
}

TEST_CASE("a slow socket is given less") {
  // A thread for each socket, so that the slow one holds up no other. An even split would give it a quarter.
  DriverRanks ranks(1, {"slow-socket", "48"}, {{"ALLSUM_NET_THREADS", "8"}});
  CHECK(ranks.succeed().counter("bytes_by_socket") < (48 << 20) / 8);
}

TEST_CASE("a small message leaves from the calling thread, in one write with its header") {
  CHECK(DriverRanks(1, {"count-sends", "2048"}).succeed()[0].out() == "sends=1 done_at_once=1\n");
}

TEST_CASE("a zero-copy send is done only when the kernel says so") {
  DriverRanks(1, {"held-notifications"}, {each_threading()}).succeed();
}

TEST_CASE("zero-copy is dropped where the kernel copies anyway, and only there") {
  DriverRanks copied(2, {"ring", "4M"}, {kAlwaysSpread, {"ALLSUM_NET_SOCKETS", "1"}},
                     {{"DRIVER_KERNEL", "true-zero-copy"}});
  copied.succeed();
  CHECK(copied.counter("zero_copy_dropped", 0) == 1);
  CHECK(copied.counter("zero_copy_dropped", 1) == 0);
  CHECK(copied.counter("zero_copy_sends", 0) < copied.counter("zero_copy_sends", 1));
}

TEST_CASE("what the kernel refuses gives one notice and a fallback") {
  using Names = std::vector<std::string>;
  const auto [fault, refused] = GENERATE(table<std::string, Names>(
      {{"refuse-options", {"SO_ZEROCOPY", "SO_BUSY_POLL", "TCP_NOTSENT_LOWAT", "TCP keep-alive"}},
       {"refuse-pinning", {"to pin more pages"}},
       {"refuse-zero-copy", {"MSG_ZEROCOPY"}}}));
  DriverRanks ranks(2, {"ring", "1M", "100"}, {{"DRIVER_KERNEL", fault}});
  const std::string log = ranks.succeed()[0].err();
  for (const std::string& what : refused) {
    CHECK_THAT(log, Has("refused " + what));
    CHECK(log.find("refused " + what) == log.rfind("refused " + what));
  }
  CHECK(ranks.counter("zero_copy_sends") == 0);
  CHECK((ranks.counter("busy_polls") == 0) == (fault == "refuse-options"));
}

TEST_CASE("small messages arrive where the kernel refuses to delay their ACKs") {
  CHECK_THAT(DriverRanks(1, {"idle-receiver"}, {{"DRIVER_KERNEL", "refuse-options"}}).succeed()[0].err(),
             Has("refused TCP_QUICKACK"));
}

TEST_CASE("a message outlives a sender that has closed") {
  DriverRanks(2, {"late-receiver", "1000"}).succeed();
}

TEST_CASE("messages outlive a sender that exits with no teardown") {
  const auto [bytes, hooks] = GENERATE(table<std::string, std::string>({{"1M", "1"}, {"256K", "0"}}));
  DriverRanks ranks(2, {"early-exit", bytes, hooks}, {each_threading(), {"ASAN_OPTIONS", "detect_leaks=0"}});
  ranks.require_status(0, 0);
  ranks.tell("ended");
  ranks.require_status(1, 0);
}

TEST_CASE("a send that is larger than its receive is an error at both ends") {
  DriverRanks ranks(2, {"too-large", GENERATE("100", "1M")});
  ranks.require_status(1, kInvalidUsage);
  CHECK_THAT(ranks[1].err(), Has("bytes to a receive of"));
  ranks.require_status(0, kRemoteError);
}

TEST_CASE("an abort in flight leaves the buffers alone and fails the peer") {
  const size_t aborter = GENERATE(0, 1);
  DriverRanks ranks(2, {"stream", GENERATE("100", "2M"), std::to_string(aborter)},
                    {{"DRIVER_ABI", aborter == 0 ? "7" : "11"}, each_threading()});
  ranks.require_status(aborter, 0);
  ranks.require_status(1 - aborter, kRemoteError);
}

TEST_CASE("a killed peer is an error") {
  const size_t victim = GENERATE(0, 1);
  DriverRanks ranks(2, {"stream", GENERATE("100", "1M")}, {each_threading()});
  ranks[1].wait_for_output("streaming");
  ranks[victim].signal(SIGKILL);
  ranks.require_status(1 - victim, kRemoteError);
  CHECK_THAT(ranks[1 - victim].err(), Has("WARN NET/allsum: lost the peer at 127.0.0.1:"));
}

TEST_CASE("only the holder of the secret is admitted") { DriverRanks(1, {"strangers"}).succeed(); }

TEST_CASE("a peer without the plugin, with another version or gone is an error") {
  DriverRanks ranks(1, {"bad-peers"}, {{"ALLSUM_TIMEOUT", "0.1"}, each_abi()});
  CHECK_THAT(ranks.succeed()[0].err(), Has("not using the allsum plugin") && Has("speaks version 99") &&
                                           Has("did not connect within") && Has("Connection refused"));
}

TEST_CASE("devices follow the settings") {
  const std::string version = GENERATE("7", "11");
  const auto devices = [&](const Environment& e) {
    return DriverRanks(1, {"devices"}, {{"DRIVER_ABI", version}}, e).succeed()[0].out();
  };
  CHECK(devices({}) == "net lo speed=10000 guid=0 pci=none\n");
  CHECK(devices({{"ALLSUM_NET_SPEED", "200000"}, {"ALLSUM_SERVERS", "127.0.0.1"}}) ==
        "net lo speed=200000 guid=0 pci=none\ncollnet lo speed=200000 guid=0 pci=none\n");
  CHECK(devices({{"ALLSUM_SERVERS", "127.0.0.1:many"}}) == "net lo speed=10000 guid=0 pci=none\n");
}

TEST_CASE("a bad setting fails init and is named") {
  const auto [name, value, status] =
      GENERATE(table<std::string, std::string, int>({{"ALLSUM_NET_SOCKETS", "17", kInvalidArgument},
                                                     {"ALLSUM_NET_DIRECT_BYTES", "small", kInvalidArgument},
                                                     {"ALLSUM_NET_TIMEOUT", "0", kInvalidArgument},
                                                     {"NCCL_SOCKET_IFNAME", "=l", kInvalidUsage}}));
  DriverRanks ranks(1, {"devices"}, {{name, value}});
  ranks.require_status(0, status);
  CHECK_THAT(ranks[0].err(), Has("WARN") && Has(name));
}

TEST_CASE("a misspelt variable is pointed out once, with or without a pool") {
  const bool has_pool = GENERATE(false, true);
  const Pool pool(1);
  DriverRanks ranks(
      3, {has_pool ? "either-way" : "devices"},
      {{"ALLSUM_NET_SOCKET", "2"}, {"ALLSUM_SERVERS", has_pool ? pool.servers() : ""}, each_abi()});
  const std::string log = ranks.succeed()[0].err();
  const std::string warning = "ALLSUM_NET_SOCKET is not one of allsum's settings";
  CHECK_THAT(log, Has(warning));
  CHECK(log.find(warning) == log.rfind(warning));
  if (has_pool) CHECK(ranks[0].out() == "reducers\n");
}

TEST_CASE("the library exports only its tables and needs no CUDA") {
  Process symbols({"nm", "--dynamic", "--defined-only", "--format=just-symbols", installed_plugin()});
  REQUIRE(symbols.wait() == 0);
  CHECK(symbols.out() ==
        "ncclCollNetPlugin_v11\nncclCollNetPlugin_v12\nncclCollNetPlugin_v7\nncclNetPlugin_v11\n"
        "ncclNetPlugin_v7\nncclTunerPlugin_v2\nncclTunerPlugin_v3\nncclTunerPlugin_v6\n");
  Process needs({"readelf", "--dynamic", installed_plugin()});
  REQUIRE(needs.wait() == 0);
  CHECK_THAT(needs.out(), Has("NODELETE") && Has("$ORIGIN") && !Has("libcuda") && !Has("libnccl.so"));
}

}  // namespace
}  // namespace allsum::test
