// The reducers as CollNet (see driver/collnet_scenarios.cpp), and the tuner.
#include <algorithm>
#include <csignal>
#include <cstring>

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

TEST_CASE("every type and operator is exact, whatever the environment says of job and wire") {
  const Pool pool(2);
  DriverRanks(3, {"every-type"}, {{"ALLSUM_SERVERS", pool.servers()}, each_abi(), {"ALLSUM_WIRE", "bf16"}},
              {{"ALLSUM_JOB", "another"}})
      .succeed();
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

TEST_CASE("a pool that is given by a name is counted in the vote") {
  const Pool pool(1);
  const Environment by_name = {
      {"ALLSUM_SERVERS", "localhost" + pool.servers().substr(pool.servers().rfind(':'))}};
  DriverRanks too_small(3, {"either-way"}, by_name);
  require_all_say(too_small, 3, "ring", "a ring of 3 nodes is at least as fast as the 1 in use");
  DriverRanks forced(3, {"either-way"}, {*by_name.begin(), {"NCCL_ALGO", "CollNetChain"}});
  require_all_say(forced, 3, "reducers");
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
    DriverRanks ranks(2, {"either-way"}, good, {{"ALLSUM_SERVERS", other.servers()}});
    require_all_say(ranks, 2, "ring", because + "each node has a pool of its own");
  }
  SECTION("when one node would tune differently") {
    DriverRanks ranks(3, {"either-way"}, good, {{"ALLSUM_NCCL_MIN_BYTES", "1"}});
    require_all_say(ranks, 3, "ring", because + "nodes differ in");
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
  DriverRanks ranks(2, {"refused-region"}, {{"ALLSUM_SERVERS", pool.servers()}, {"DRIVER_ABI", "7"}});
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
  ranks.tell("killed");
  CHECK(ranks.succeed().counter("failovers") == 1);
}

TEST_CASE("a killed node fails the others") {
  const Pool pool(2);
  DriverRanks ranks(2, {"endless-chain"}, {{"ALLSUM_SERVERS", pool.servers()}});
  ranks[1].wait_for_output("summing");
  ranks[1].signal(SIGKILL);
  ranks.require_status(0, kRemoteError);
  CHECK_THAT(ranks[0].err(), Has("an all-reduce through the reducers failed: "));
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
  CHECK(std::memcmp(&v12, &v11, sizeof v11) == 0);
}

using Choice = std::pair<int, int>;  // an algorithm and a protocol
constexpr Choice kLeftToNccl{-1, -1}, kChain{abi::kCollNetChain, abi::kSimple},
    kRing{abi::kRing, abi::kSimple}, kTree{abi::kTree, abi::kLowLatency};
constexpr size_t kLong = 64 << 10;

// The tuner's tables, for a communicator of `nodes` beside a pool of `reducers`.
class Tuners {
 public:
  Tuners(size_t nodes, size_t reducers, const Environment& settings = {})
      : environment_(variables(reducers, settings)) {
    driver::check(v2_.init(8 * nodes, nodes, driver::print_log, &contexts_[0]));
    driver::check(v3_.init(8 * nodes, nodes, driver::print_log, &contexts_[1]));
    driver::check(v6_.init(&contexts_[2], 1, 8 * nodes, nodes, driver::print_log, nullptr, nullptr));
  }
  ~Tuners() {
    v2_.destroy(contexts_[0]);
    v3_.destroy(contexts_[1]);
    v6_.destroy(contexts_[2]);
  }

  Choice v2(size_t bytes, bool collnet_ok = true, int function = abi::kAllReduce) const {
    Choice choice = kLeftToNccl;
    int channels = 0;
    driver::check(v2_.get_coll_info(contexts_[0], function, bytes, collnet_ok ? 1 : 0, 0, 1, &choice.first,
                                    &choice.second, &channels));
    return choice;
  }

  // The algorithm that NCCL takes once versions 3 and 6 have seen these costs.
  int cheapest(size_t bytes, const std::map<int, float>& offered) const {
    std::vector<float> costs(7 * 3, -1);
    for (const auto& [algorithm, cost] : offered) costs[algorithm * 3 + abi::kSimple] = cost;
    std::vector<float> costs_v6 = costs;
    int channels = 0;
    driver::check(v3_.get_coll_info(contexts_[1], abi::kAllReduce, bytes, 1, costs.data(), 7, 3, &channels));
    driver::check(
        v6_.get_coll_info(contexts_[2], abi::kAllReduce, bytes, 1, costs_v6.data(), 7, 3, 0, &channels));
    CHECK(costs == costs_v6);
    CHECK(channels == 0);
    const auto best =
        std::ranges::min_element(costs, {}, [](float cost) { return cost < 0 ? 3.6e9F : cost; });
    return *best < 0 ? -1 : static_cast<int>(best - costs.begin()) / 3;
  }

 private:
  static Environment variables(size_t reducers, Environment settings) {
    std::string servers;
    for (size_t i = 1; i <= reducers; ++i) servers += "127.0.0.1:" + std::to_string(i) + ",";
    settings.insert({{"ALLSUM_SERVERS", servers}, {"NCCL_NET_PLUGIN", installed_plugin()}});
    return settings;
  }

  ScopedEnvironment environment_;
  driver::PluginLibrary library_;
  const abi::TunerV2& v2_ = library_.table<abi::TunerV2>("ncclTunerPlugin_v2");
  const abi::TunerV3& v3_ = library_.table<abi::TunerV3>("ncclTunerPlugin_v3");
  const abi::TunerV6& v6_ = library_.table<abi::TunerV6>("ncclTunerPlugin_v6");
  std::array<void*, 3> contexts_{};
};

TEST_CASE("the tuner takes the reducers when they are the faster way") {
  const std::map<int, float> ring_looks_best = {{abi::kRing, 10}, {abi::kCollNetChain, 20}};
  const std::map<int, float> chain_looks_best = {
      {abi::kRing, 20}, {abi::kCollNetChain, 10}, {abi::kNvls, 15}};
  {
    const Tuners tuners(4, 3);
    CHECK(tuners.v2(kLong) == kChain);
    CHECK(tuners.v2(kLong - 1) == kTree);
    CHECK(tuners.v2(kLong, false) == kLeftToNccl);
    CHECK(tuners.v2(kLong, true, 2) == kLeftToNccl);
    CHECK(tuners.cheapest(kLong, ring_looks_best) == abi::kCollNetChain);
    CHECK(tuners.cheapest(kLong - 1, chain_looks_best) == abi::kRing);
    CHECK(tuners.cheapest(kLong, {{abi::kRing, 1}, {abi::kCollNetChain, 3}, {abi::kNvls, 2}}) == abi::kNvls);
    CHECK(tuners.cheapest(kLong, {{abi::kRing, 10}}) == abi::kRing);
    CHECK(tuners.cheapest(1, {{abi::kRing, 2}, {abi::kNvls, 1}}) == abi::kNvls);
    CHECK(tuners.cheapest(1, {{abi::kCollNetChain, 10}}) == abi::kCollNetChain);
  }
  for (const auto& [nodes, reducers] : {std::pair(2, 16), {4, 2}, {16, 8}}) {
    const Tuners tuners(nodes, reducers);
    CHECK(tuners.v2(1 << 30) == kRing);
    CHECK(tuners.cheapest(1 << 30, chain_looks_best) == abi::kRing);
  }
  CHECK(Tuners(16, 1, {{"ALLSUM_SERVERS", "service"}}).v2(kLong) == kChain);
  CHECK(Tuners(2, 1, {{"ALLSUM_SERVERS", "service"}}).v2(kLong) == kRing);
  CHECK(Tuners(16, 9).v2(kLong) == kChain);
  CHECK(Tuners(16, 5, {{"ALLSUM_NCCL_REDUCER_LINK", "200"}}).v2(kLong) == kChain);
  CHECK(Tuners(4, 4, {{"ALLSUM_NCCL_MIN_BYTES", "1M"}}).v2(kLong) == kTree);
  CHECK(Tuners(4, 0).v2(kLong) == kLeftToNccl);
  CHECK(Tuners(2, 1, {{"NCCL_ALGO", "CollNetChain"}}).v2(kLong) == kLeftToNccl);
  CHECK(Tuners(4, 4, {{"ALLSUM_NCCL_MIN_BYTES", "few"}}).v2(kLong) == kLeftToNccl);
}

}  // namespace
}  // namespace allsum::test
