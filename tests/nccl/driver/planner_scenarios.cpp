// How NCCL turns a group of calls into work, with the plugin's tuner: the algorithm, the thread blocks, and
// what goes through CollNet. The nodes have one card each.
#include <algorithm>
#include <cstdio>

#include "common/base/divide_up.hpp"
#include "common/config/environment.hpp"
#include "tests/nccl/driver/bootstrap.hpp"

namespace allsum::driver {
namespace {

constexpr int kAllGather = 2;
constexpr int kAlgorithms = 7;
constexpr int kProtocols = 3;
constexpr size_t kSteps = 8;
constexpr size_t kChannelsInSlice = 8;

// A communicator of NCCL 2.`release`, which is 21, 28 or 30. DRIVER_NO_COLLNET makes it one without CollNet.
class Planner {
 public:
  Planner(size_t release, size_t nodes, size_t gpus) : release_(release), gpus_(gpus) {
    void* unused = nullptr;
    if (release == 21) check(library_.table<abi::CollNetV7>("ncclCollNetPlugin_v7").init(print_log));
    if (release == 28)
      check(library_.table<abi::CollNetV11>("ncclCollNetPlugin_v11").init(&unused, 1, print_log));
    if (release == 30)
      check(library_.table<abi::CollNetV12>("ncclCollNetPlugin_v12").init(&unused, 1, print_log));
    channels_ =
        std::max(gpus > 1 ? 3UL : 2UL, std::stoul(config::variable("NCCL_MIN_NCHANNELS").value_or("0")));
    if (release == 21) check(v2_.init(nodes * gpus, nodes, print_log, &tuner_));
    if (release == 28) check(v3_.init(nodes * gpus, nodes, print_log, &tuner_));
    if (release == 30) check(v6_.init(&tuner_, 1, nodes * gpus, nodes, print_log, nullptr, nullptr));
  }
  ~Planner() { v6_.destroy(tuner_); }

  // `count` calls of `bytes` each, in one ncclGroupStart.
  void print_plan(int function, size_t bytes, size_t count) const {
    const Choice choice = ask(function, bytes * count, count);
    // NCCL 2.21 then asks about each call, but keeps the algorithm.
    for (size_t i = 0; release_ == 21 && i < count; ++i) ask(function, bytes, 1);
    expect(static_cast<size_t>(choice.channels) <= channels_, "no more channels than there are");
    const size_t bytes_for_a_channel = choice.is_collnet ? 320 << 10 : 4 << 10;
    const size_t blocks = choice.channels != 0
                              ? static_cast<size_t>(choice.channels)
                              : std::clamp<size_t>(bytes * count / bytes_for_a_channel, 1, channels_);
    if (!choice.is_collnet) {
      printf("ring blocks=%zu\n", blocks);
      return;
    }
    const size_t step = blocks * chunk_bytes(bytes, blocks);
    const size_t steps = divide_up(bytes, step);
    printf("reducers blocks=%zu in_flight=%zu sent=%zu slice=%zu\n", blocks, std::min(steps, kSteps) * step,
           count * steps * step, step / blocks * std::min(blocks, kChannelsInSlice));
  }

 private:
  struct Choice {
    bool is_collnet;
    int channels;
  };

  // Left to itself, NCCL takes CollNet at every size.
  Choice ask(int function, size_t bytes, size_t count) const {
    const bool offered = function == abi::kAllReduce && !config::variable("DRIVER_NO_COLLNET");
    int channels = 0;
    if (release_ == 21) {
      int algorithm = offered ? abi::kCollNetChain : abi::kRing;
      int protocol = 0;
      check(v2_.get_coll_info(tuner_, function, bytes, offered ? 1 : 0, 0, 1, &algorithm, &protocol,
                              &channels));
      return {algorithm == abi::kCollNetChain, channels};
    }
    std::vector<float> costs(size_t{kAlgorithms} * kProtocols, -1);
    const float ring = costs[abi::kRing * kProtocols + abi::kSimple] = 20;
    const float& chain = costs[abi::kCollNetChain * kProtocols + abi::kSimple] = offered ? 10 : -1;
    const auto pipelined = static_cast<int>(divide_up(count, channels_));
    check(release_ == 28 ? v3_.get_coll_info(tuner_, function, bytes, pipelined, costs.data(), kAlgorithms,
                                             kProtocols, &channels)
                         : v6_.get_coll_info(tuner_, function, bytes, pipelined, costs.data(), kAlgorithms,
                                             kProtocols, 0, &channels));
    return {chain >= 0 && chain < ring, channels};
  }

  size_t chunk_bytes(size_t bytes, size_t blocks) const {
    const size_t share = bytes / blocks / gpus_;
    size_t chunk = share >= 16 << 20   ? 256 << 10
                   : share >= 1 << 20  ? 128 << 10
                   : share >= 64 << 10 ? 64 << 10
                                       : 32 << 10;
    if (release_ != 30) return chunk;
    check(v6_.get_chunk_size(tuner_, abi::kAllReduce, bytes, abi::kCollNetChain, abi::kSimple,
                             static_cast<int>(blocks), &chunk));
    expect(chunk != 0 && chunk % 512 == 0 && chunk <= 512 << 10, "a chunk that NCCL takes as it is");
    return chunk;
  }

  size_t release_;
  size_t gpus_;
  size_t channels_ = 0;
  PluginLibrary library_;
  const abi::TunerV2& v2_ = library_.table<abi::TunerV2>("ncclTunerPlugin_v2");
  const abi::TunerV3& v3_ = library_.table<abi::TunerV3>("ncclTunerPlugin_v3");
  const abi::TunerV6& v6_ = library_.table<abi::TunerV6>("ncclTunerPlugin_v6");
  void* tuner_ = nullptr;
};

// RELEASE NODES GPUS [BYTES COUNT]...: a line for each group of all-reduces, and then one for a long
// all-gather. The communicator is made twice, as a job has several.
DRIVER_SCENARIO("plan") {
  const Planner first(arguments.at(0), arguments.at(1), arguments.at(2));
  const Planner planner(arguments[0], arguments[1], arguments[2]);
  for (size_t i = 3; i < arguments.size(); i += 2)
    planner.print_plan(abi::kAllReduce, arguments[i], arguments.at(i + 1));
  planner.print_plan(kAllGather, 25 << 20, 1);
}

}  // namespace
}  // namespace allsum::driver
