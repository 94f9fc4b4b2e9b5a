// The reducers as CollNet (see driver/collnet_scenarios.cpp).
#include <csignal>
#include <cstring>

#include "client/nccl/settings.hpp"
#include "proto/wire.hpp"
#include "tests/nccl/driver/fake_nccl.hpp"
#include "tests/nccl/ranks.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/reducer.hpp"

namespace allsum::test {
namespace {

void require_all_say(DriverRanks& ranks, size_t count, const std::string& way,
                     const std::string& reason = "") {
  ranks.succeed();
  for (size_t rank = 0; rank < count; ++rank) {
    CHECK(ranks[rank].out() == way + "\n");
    CHECK_THAT(ranks[rank].err(), Has(reason));
  }
}

TEST_CASE("every type and operator is exact in a short call, whatever the job's name and wire") {
  const Pool pool(2);
  DriverRanks(3, {"every-type"}, {{"ALLSUM_SERVERS", pool.servers()}, each_abi(), {"ALLSUM_WIRE", "bf16"}},
              {{"ALLSUM_JOB", "another"}})
      .succeed();
}

// Just over the longest slice of a short call.
constexpr size_t kLongSlice = (256 << 10) + 512;

std::vector<std::string> expecting_wire(proto::Wire wire) {
  return {"wires", cat(static_cast<int>(wire)), cat(kLongSlice)};
}

TEST_CASE("long fp32 sums take a 16-bit wire at half the bytes, and padding spoils no value") {
  using enum proto::Wire;
  const auto [asked, taken, version] = GENERATE(table<std::string, proto::Wire, std::string>(
      {{"", kExact, "11"}, {"fp16", kFp16, "7"}, {"bf16", kBf16, "11"}, {"int8", kBf16, "11"}}));
  const auto chunks = fixed_chunks();
  const Pool pool(2);
  DriverRanks ranks(3, expecting_wire(taken),
                    {{"ALLSUM_SERVERS", pool.servers()},
                     {"ALLSUM_WIRE", asked},
                     {"ALLSUM_SKIP_ZEROS", "0"},
                     {"DRIVER_ABI", version}});
  constexpr size_t kAlwaysExact = 5 * kLongSlice + (64 << 10) + (256 << 10);
  const std::string log = ranks.succeed()[0].err();
  CHECK(ranks.counter("bytes_received") == kAlwaysExact + (taken == kExact ? 2 : 1) * kLongSlice);
  CHECK(ranks.counter("bytes_sent") == ranks.counter("bytes_received"));
  CHECK((log.find("WARN") != std::string::npos) == (asked == "int8"));
}

TEST_CASE("a process says once that the 8-bit wire acts as bf16") {
  const Pool pool(1);
  DriverRanks ranks(3, {"either-way", "2"}, {{"ALLSUM_SERVERS", pool.servers()}, {"ALLSUM_WIRE", "int8"}});
  const std::string log = ranks.succeed()[0].err();
  const std::string warning = "WARN NET/allsum: ALLSUM_WIRE=int8 acts as bf16";
  CHECK_THAT(log, Has(warning));
  CHECK(log.find(warning) == log.rfind(warning));
}

TEST_CASE("under NCCL 2.30 all nodes stay exact if one may have another tuner") {
  const auto [tuner, is_ours] = GENERATE(table<std::string, bool>(
      {{"/opt/lib/libnccl-net-allsum.so", true}, {"libnccl-tuner.so", false}, {"", false}}));
  std::vector<std::string> scenario = expecting_wire(is_ours ? proto::Wire::kBf16 : proto::Wire::kExact);
  scenario.emplace_back("1");
  const Pool pool(1);
  DriverRanks ranks(3, scenario,
                    {{"ALLSUM_SERVERS", pool.servers()},
                     {"ALLSUM_WIRE", "bf16"},
                     {"NCCL_TUNER_PLUGIN", "libnccl-net-allsum.so"}},
                    {{"NCCL_TUNER_PLUGIN", tuner}});
  CHECK((ranks.succeed()[0].err().find("all calls stay exact") == std::string::npos) == is_ours);
}

TEST_CASE("a bad wire is named, and leaves the job on the ring") {
  DriverRanks ranks(3, {"either-way"}, {{"ALLSUM_SERVERS", "127.0.0.1:1"}, {"ALLSUM_WIRE", "fp8"}});
  require_all_say(ranks, 3, "ring", "WARN NET/allsum: ALLSUM_WIRE");
  CHECK_THAT(ranks[0].err(), Has("exact, bf16, fp16 or int8"));
}

TEST_CASE("64 calls can be outstanding, and their bytes go through the reducers") {
  const Pool pool(2);
  DriverRanks(3, {"chain", "1M", "32K", "8"}, {{"ALLSUM_SERVERS", pool.servers()}, each_abi()}).succeed();
  constexpr double kBytes = 3 * 2 * (4 << 20);  // ranks, groups, a message
  CHECK(pool.metric("allsum_received_bytes_total") >= kBytes);
  CHECK(pool.metric("allsum_sent_bytes_total") >= kBytes);
}

TEST_CASE("one reducer that all can reach is enough") {
  Pool pool(3);
  pool[0].kill();
  pool[2].kill();
  DriverRanks ranks(3, {"either-way"}, {{"ALLSUM_SERVERS", pool.servers()}});
  require_all_say(ranks, 3, "reducers", "on 1 of 3 reducers");
}

TEST_CASE("a group that would never use the pool declines without asking it") {
  const auto [nodes, algo, cause] = GENERATE(table<size_t, std::string, std::string>(
      {{2, "", "on two nodes a ring is as fast"}, {3, "Ring", "NCCL_ALGO leaves CollNet out"}}));
  DriverRanks ranks(
      nodes, {"either-way"},
      {{"ALLSUM_SERVERS", "127.0.0.1:1"}, {"ALLSUM_NCCL_POOL_WAIT", "1h"}, {"NCCL_ALGO", algo}});
  require_all_say(ranks, nodes, "ring", cause);
}

TEST_CASE("a pool that is down is waited for only briefly by a later group, or with over 8 GPUs a node") {
  DriverRanks twice(3, {"either-way", "2"},
                    {{"ALLSUM_SERVERS", "127.0.0.1:1"}, {"ALLSUM_NCCL_POOL_WAIT", "4"}});
  DriverRanks large(3, {"either-way"}, {{"ALLSUM_SERVERS", "127.0.0.1:1"}}, {{"LOCAL_WORLD_SIZE", "16"}});
  CHECK_THAT(twice.succeed()[0].err(), Has("did not start within 4 s") && Has("did not start within 3 s"));
  require_all_say(large, 3, "ring", "did not start within 3 s");
}

TEST_CASE("all nodes fall back to the ring together and say why") {
  Pool pool(1, {}, {{"ALLSUM_TOKEN", "the pool's own token"}});
  const Environment good = {{"ALLSUM_SERVERS", pool.servers()},
                            {"ALLSUM_TOKEN", "the pool's own token"},
                            {"ALLSUM_NCCL_POOL_WAIT", "0.5"}};
  const std::string because = "WARN NET/allsum: all nodes do without the reducers, because ";
  SECTION("with no reducer") {
    pool[0].kill();
    DriverRanks ranks(3, {"either-way"}, good, {{"DRIVER_ABI", "7"}});
    require_all_say(ranks, 3, "ring", because + "the node at 127.0.0.1 says: ");
    CHECK_THAT(ranks[1].err(), Has(pool.servers()));
  }
  SECTION("when the pool turns one node away") {
    DriverRanks ranks(3, {"either-way"}, good, {{"ALLSUM_TOKEN", "some other pool's token"}});
    require_all_say(ranks, 3, "ring", because);
  }
  SECTION("when each node has started a pool of its own") {
    const Pool other(1);
    DriverRanks ranks(3, {"either-way"}, good, {{"ALLSUM_SERVERS", other.servers()}});
    require_all_say(ranks, 3, "ring", because + "each node has a pool of its own");
  }
  SECTION("when one node would tune differently") {
    DriverRanks ranks(3, {"either-way"}, good,
                      {{GENERATE("ALLSUM_NCCL_MIN_BYTES", "NCCL_MIN_NCHANNELS"), "1"}});
    require_all_say(ranks, 3, "ring", because + "nodes differ in");
  }
  SECTION("when one node has another wire") {
    DriverRanks ranks(3, {"either-way"}, good, {{"ALLSUM_WIRE", "bf16"}});
    require_all_say(ranks, 3, "ring", because + "nodes differ in ALLSUM_WIRE");
  }
}

TEST_CASE("connect gives up on a node that never votes") {
  const Pool pool(1);
  DriverRanks(
      3, {"absent-member", GENERATE("0", "2")},
      {{"ALLSUM_SERVERS", pool.servers()}, {"ALLSUM_NCCL_POOL_WAIT", "0.3"}, {"ALLSUM_NET_TIMEOUT", "0.3"}})
      .succeed();
}

TEST_CASE("GPU memory is refused with the remedy, and spoils no other call") {
  const Pool pool(1);
  DriverRanks ranks(2, {"refused-region"},
                    {{"ALLSUM_SERVERS", pool.servers()}, {"DRIVER_ABI", "7"}, {"NCCL_ALGO", "CollNetChain"}});
  CHECK_THAT(ranks.succeed()[0].err(), Has("NCCL_GRAPH_REGISTER=0"));
}

TEST_CASE("an abort with calls in flight leaves the buffer alone and fails the other nodes") {
  const Pool pool(2);
  DriverRanks ranks(3, {"endless-chain", "1"}, {{"ALLSUM_SERVERS", pool.servers()}, each_abi()});
  ranks.require_status(1, 0);
  ranks.require_status(0, kRemoteError);
  ranks.require_status(2, kRemoteError);
}

TEST_CASE("sums go on, exact, when a reducer is killed") {
  Pool pool(2);
  DriverRanks ranks(3, {"chain-until-told"}, {{"ALLSUM_SERVERS", pool.servers()}});
  ranks[0].wait_for_output("summing");
  pool[0].kill();
  ranks.tell("enough");
  CHECK(ranks.succeed().counter("failovers") == 1);
}

TEST_CASE("a killed node fails the others") {
  const Pool pool(2);
  DriverRanks ranks(3, {"endless-chain"}, {{"ALLSUM_SERVERS", pool.servers()}});
  ranks[1].wait_for_output("summing");
  ranks[1].signal(SIGKILL);
  ranks.require_status(0, kRemoteError);
  CHECK_THAT(ranks[0].err(), Has("an all-reduce through the reducers failed: "));
}

TEST_CASE("a stopped node is waited for, unless the user sets a limit") {
  const Pool pool(1);
  const bool has_limit = GENERATE(false, true);
  DriverRanks ranks(3, {"chain-until-told"},
                    {{"ALLSUM_SERVERS", pool.servers()},
                     {"ALLSUM_SILENCE", "1"},
                     {"ALLSUM_TIMEOUT", has_limit ? "4" : ""}});
  ranks[0].wait_for_output("summing");
  ranks[1].signal(SIGSTOP);
  if (has_limit) return ranks.require_status(0, kRemoteError);
  ranks[0].wait_for_output("no heartbeat");
  ranks[1].signal(SIGCONT);
  ranks.tell("enough");
  ranks.succeed();
}

TEST_CASE("by default a late peer has no limit, and a silent host as long as TCP gives NCCL") {
  const nccl::NetSettings settings = nccl::read_net_settings();
  CHECK(settings.late_timeout > std::chrono::days(100));
  CHECK(settings.peer_timeout >= std::chrono::minutes(15));
}

TEST_CASE("a pool that stays away ends the job") {
  Pool pool(1);
  DriverRanks ranks(3, {"endless-chain"}, {{"ALLSUM_SERVERS", pool.servers()}, {"ALLSUM_NET_TIMEOUT", "3"}});
  ranks[0].wait_for_output("summing");
  pool[0].kill();
  ranks.require_status(0, kRemoteError);
  CHECK_THAT(ranks[0].err(), Has("no reducer has served all nodes for 3 s"));
}

namespace abi = nccl::abi;

TEST_CASE("NCCL 2.30 gets version 11's CollNet with wider properties, and no all-gather to call") {
  const ScopedEnvironment environment(
      {{"NCCL_NET_PLUGIN", installed_plugin()}, {"NCCL_SOCKET_IFNAME", "=lo"}});
  const driver::PluginLibrary library;
  auto v12 = library.table<abi::CollNetV12>("ncclCollNetPlugin_v12");
  auto v11 = library.table<abi::CollNetV11>("ncclCollNetPlugin_v11");
  abi::PropertiesV12 properties{};
  driver::check(v12.get_properties(0, &properties));
  CHECK(std::string(properties.name) == "lo");
  CHECK((properties.merged_count == 1 && properties.max_collective_bytes > 0));
  CHECK((properties.rail == -1 && properties.plane == -1));
  CHECK((v12.iallgather == nullptr && v12.ireducescatter == nullptr));
  v12.get_properties = nullptr;
  v11.get_properties = nullptr;
  v12.init = v11.init;  // only the older one adds channels
  CHECK(std::memcmp(&v12, &v11, sizeof v11) == 0);
}

}  // namespace
}  // namespace allsum::test
