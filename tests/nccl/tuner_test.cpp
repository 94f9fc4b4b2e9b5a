// The tuner: by itself, and as NCCL plans with it (see driver/planner_scenarios.cpp).
#include <algorithm>

#include "client/nccl/collnet/narrowing.hpp"
#include "client/nccl/collnet/pool_settings.hpp"
#include "tests/nccl/driver/fake_nccl.hpp"
#include "tests/nccl/ranks.hpp"
#include "tests/support/catch.hpp"

namespace allsum::test {
namespace {

namespace abi = nccl::abi;

using Choice = std::pair<int, int>;  // an algorithm and a protocol
constexpr Choice kLeftToNccl{-1, -1}, kChain{abi::kCollNetChain, abi::kSimple},
    kRing{abi::kRing, abi::kSimple}, kTree{abi::kTree, abi::kLowLatency};
constexpr size_t kLong = 64 << 10;

// The tuner's tables, for a communicator of four nodes beside a pool.
class Tuners {
 public:
  explicit Tuners(const Environment& settings = {}) : environment_(variables(settings)) {
    constexpr size_t kNodes = 4;
    driver::check(v2_.init(8 * kNodes, kNodes, driver::print_log, &contexts_[0]));
    driver::check(v3_.init(8 * kNodes, kNodes, driver::print_log, &contexts_[1]));
    driver::check(v6_.init(&contexts_[2], 1, 8 * kNodes, kNodes, driver::print_log, nullptr, nullptr));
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
  static Environment variables(Environment settings) {
    settings.insert({{"ALLSUM_SERVERS", "127.0.0.1:1"}, {"NCCL_NET_PLUGIN", installed_plugin()}});
    return settings;
  }

  ScopedEnvironment environment_;
  driver::PluginLibrary library_;
  const abi::TunerV2& v2_ = library_.table<abi::TunerV2>("ncclTunerPlugin_v2");
  const abi::TunerV3& v3_ = library_.table<abi::TunerV3>("ncclTunerPlugin_v3");
  const abi::TunerV6& v6_ = library_.table<abi::TunerV6>("ncclTunerPlugin_v6");
  std::array<void*, 3> contexts_{};
};

TEST_CASE("the tuner takes the reducers for long all-reduces wherever CollNet has connected") {
  const std::map<int, float> ring_looks_best = {{abi::kRing, 10}, {abi::kCollNetChain, 20}};
  const std::map<int, float> chain_looks_best = {
      {abi::kRing, 20}, {abi::kCollNetChain, 10}, {abi::kNvls, 15}};
  {
    const Tuners tuners;
    CHECK(tuners.v2(kLong) == kChain);
    CHECK(tuners.v2(kLong, false) == kLeftToNccl);
    CHECK(tuners.v2(kLong - 1) == kTree);
    CHECK(tuners.v2(kLong, true, 2) == kLeftToNccl);
    CHECK(tuners.cheapest(kLong, ring_looks_best) == abi::kCollNetChain);
    CHECK(tuners.cheapest(kLong - 1, chain_looks_best) == abi::kRing);
    CHECK(tuners.cheapest(kLong, {{abi::kRing, 1}, {abi::kCollNetChain, 3}, {abi::kNvls, 2}}) == abi::kNvls);
    CHECK(tuners.cheapest(kLong, {{abi::kRing, 10}}) == abi::kRing);
    CHECK(tuners.cheapest(1, {{abi::kRing, 2}, {abi::kNvls, 1}}) == abi::kNvls);
    CHECK(tuners.cheapest(1, {{abi::kCollNetChain, 10}}) == abi::kCollNetChain);
  }
  CHECK(Tuners(Environment{{"ALLSUM_NCCL_MIN_BYTES", "1M"}}).v2(kLong) == kRing);
  CHECK(Tuners(Environment{{"ALLSUM_SERVERS", ""}}).v2(kLong) == kLeftToNccl);
  CHECK(Tuners(Environment{{"NCCL_ALGO", "CollNetChain"}}).v2(kLong) == kLeftToNccl);
  CHECK(Tuners(Environment{{"ALLSUM_NCCL_MIN_BYTES", "few"}}).v2(kLong) == kLeftToNccl);
}

TEST_CASE("with a narrow wire the tuner keeps long calls off NVLS, but not within a node") {
  const Tuners tuners(Environment{{"ALLSUM_WIRE", "bf16"}});
  CHECK(tuners.cheapest(kLong, {{abi::kRing, 1}, {abi::kCollNetChain, 3}, {abi::kNvls, 2}}) ==
        abi::kCollNetChain);
  CHECK(tuners.cheapest(kLong, {{abi::kRing, 2}, {abi::kNvls, 1}}) == abi::kNvls);
}

TEST_CASE("NCCL_ALGO is read as NCCL reads it") {
  using enum nccl::AlgoChoice;
  for (const char* text :
       {"Ring", "ring,TREE", "^CollNetChain,CollNetDirect,NVLS", "NVLSTree", "CollNetChain;AllReduce:tree"})
    CHECK(nccl::parse_algo(text) == kExcludes);
  for (const char* text : {"^Tree", "Ring,CollNetChain", "broadcast:ring", "ring;allreduce:^tree"})
    CHECK(nccl::parse_algo(text) == kAllows);
  for (const char* text :
       {"CollNetChain", "allreduce:collnetchain", "ring;allreduce:CollNetDirect;reduce:ring"})
    CHECK(nccl::parse_algo(text) == kForces);
}

struct Plan {
  std::string out;
  std::string log;

  // The number after the first "NAME=".
  size_t first(const std::string& name) const {
    return std::stoul(out.substr(out.find(name + "=") + name.size() + 1));
  }
  size_t warnings() const {
    size_t count = 0;
    for (size_t at = log.find("WARN"); at != std::string::npos; at = log.find("WARN", at + 1)) ++count;
    return count;
  }
};

Plan plan(std::vector<std::string> numbers, Environment settings = {}) {
  numbers.insert(numbers.begin(), "plan");
  settings.insert(
      {{"ALLSUM_SERVERS", "127.0.0.1:1"}, {"NCCL_COLLNET_ENABLE", "1"}, {"RANK", ""}, {"WORLD_SIZE", ""}});
  if (!settings["WORLD_SIZE"].empty()) settings["RANK"] = "0";
  DriverRanks ranks(1, numbers, settings);
  return {ranks.succeed()[0].out(), ranks[0].err()};
}

std::string each_release() { return GENERATE("21", "28", "30"); }

TEST_CASE(
    "a bucket has in flight twice what 100 Gbit/s carries in 200 us, and other calls get no more blocks") {
  const std::string release = each_release();
  for (const char* gpus : {"1", "8"}) {
    const Plan bucket = plan({release, "4", gpus, "25M", "1"});
    CHECK(bucket.first("in_flight") >= (gpus[0] == '1' ? 5'000'000 : 4'000'000));
    CHECK(bucket.first("sent") <= 26 << 20);
    CHECK(bucket.first("blocks") <= (release == "30" ? 3 : 8));
    CHECK(std::stoul(bucket.out.substr(bucket.out.rfind('=') + 1)) <= 3);
  }
}

TEST_CASE("a job with no shared pool, or whose user has chosen, keeps its channels") {
  const Environment settings =
      GENERATE(Environment{{"ALLSUM_SERVERS", ""}}, Environment{{"ALLSUM_PRIVATE_POOL", "127.0.0.1:1"}},
               Environment{{"NCCL_ALGO", "Ring"}}, Environment{{"NCCL_MAX_NCHANNELS", "2"}},
               Environment{{"NCCL_MIN_NCHANNELS", "2"}});
  CHECK(plan({"28", "4", "1"}, settings).out == "ring blocks=2\n");
}

TEST_CASE("nodes that differ only in what NCCL allows plan alike") {
  const std::vector<std::string> calls = {"28", "4", "1", "25M", "1", "32K", "1", "1M", "20"};
  const Environment settings =
      GENERATE(Environment{{"NCCL_MIN_NCHANNELS", "8"}}, Environment{{"NCCL_MAX_NCHANNELS", "32"}},
               Environment{{"GROUP_WORLD_SIZE", "1"}}, Environment{{"NCCL_MIN_CTAS", "2"}});
  CHECK(plan(calls, settings).out == plan(calls).out);
}

TEST_CASE("calls in one group are judged by the size of each") {
  const std::string release = each_release();
  const Plan small = plan({release, "4", "1", "1K", "200", "1K", "200"});
  // NCCL 2.21 shows a group's calls only after it has asked.
  CHECK(small.out.starts_with(release == "21" ? "reducers" : "ring"));
  CHECK(small.out.find("reducers", 1) == std::string::npos);
  const Plan large = plan({release, "4", "1", "4M", "20", "4M", "20"});
  CHECK(large.out.find("ring") == large.out.rfind("ring"));
  CHECK(large.first("sent") == 80 << 20);
}

TEST_CASE("under NCCL 2.30 a call of any size is hardly padded") {
  for (const size_t bytes : {65'540, 700'004, 1'048'580, 9'999'996, 1'073'741'828})
    CHECK(plan({"30", "4", "8", std::to_string(bytes), "1"}).first("sent") <= bytes + bytes / 50);
}

TEST_CASE("the size of a slice tells a bucket from a short call, even one of a large group") {
  const std::string release = each_release();
  for (const char* gpus : {"1", "8"})
    CHECK(plan({release, "4", gpus, "25M", "1"}).first("slice") > nccl::kMostSmallSliceBytes);
  for (const char* count : {"1", "1000"}) {
    const Plan small = plan({release, "4", "1", "65532", count},
                            {{"ALLSUM_NCCL_MIN_BYTES", "0"}, {"NCCL_MIN_NCHANNELS", "32"}});
    CHECK(small.first("slice") <= nccl::kMostSmallSliceBytes);
  }
}

TEST_CASE("where NCCL leaves the reducers off, one warning gives the cause") {
  using Numbers = std::vector<std::string>;
  const auto [shape, setting, cause] = GENERATE(table<Numbers, Environment::value_type, std::string>(
      {{{"4", "8"}, {"NCCL_ALGO", "Ring"}, "NCCL_ALGO leaves CollNet out"},
       {{"4", "8"}, {"NCCL_COLLNET_ENABLE", ""}, "NCCL_COLLNET_ENABLE is not 1 on this node"},
       {{"4", "1"}, {"NCCL_COLLNET_ENABLE", "1"}, "another node lacks NCCL_COLLNET_ENABLE=1"},
       {{"4", "16"}, {"NCCL_COLLNET_ENABLE", "1"}, "over 8 GPUs a node"},
       {{"2", "8"}, {"WORLD_SIZE", "16"}, "on two nodes"}}));
  const Numbers numbers = {"28", shape[0], shape[1], "1M", "1", "1M", "1"};
  const Plan first = plan(numbers, {setting, {"DRIVER_NO_COLLNET", "1"}});
  CHECK(first.warnings() == 1);
  CHECK_THAT(first.log, Has(cause));
  if (shape[1] != "1")
    CHECK(plan(numbers, {setting, {"DRIVER_NO_COLLNET", "1"}, {"LOCAL_RANK", "1"}}).warnings() == 0);
}

TEST_CASE("there is no warning without a pool, within a node, or for a pair of nodes in a larger job") {
  CHECK(plan({"28", "4", "16", "1M", "1"}, {{"DRIVER_NO_COLLNET", "1"}, {"ALLSUM_SERVERS", ""}}).warnings() ==
        0);
  CHECK(plan({"28", "1", "16", "1M", "1"}, {{"DRIVER_NO_COLLNET", "1"}}).warnings() == 0);
  CHECK(plan({"28", "2", "1", "1M", "1"}, {{"DRIVER_NO_COLLNET", "1"}, {"WORLD_SIZE", "32"}}).warnings() ==
        0);
}

}  // namespace
}  // namespace allsum::test
