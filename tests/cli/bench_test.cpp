// The benchmark's check of results. tests/plan/test_bench.py runs the command itself.
#include <cstring>
#include <set>

#include "client/cli/bench/measure.hpp"
#include "client/cli/bench/pattern.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/reducer.hpp"
#include "tests/support/reference.hpp"

namespace allsum::test {
namespace {

using proto::Dtype;
using proto::Wire;

// Copies its input, as a collective of one rank does, and then lets a test spoil the output.
class SpoilingBackend final : public cli::BenchBackend {
 public:
  using Spoil = std::function<void(std::span<std::byte>)>;
  SpoilingBackend(size_t bytes, Spoil spoil) : memory_(bytes), spoil_(std::move(spoil)) {}

  void write(size_t offset, std::span<const std::byte> bytes) override {
    std::memcpy(&memory_.at(offset), bytes.data(), bytes.size());
  }
  void read(size_t offset, std::span<std::byte> bytes) override {
    std::memcpy(bytes.data(), &memory_.at(offset), bytes.size());
  }
  void post(const cli::Collective& call, size_t in, size_t out) override {
    if (!spoil_) return;
    std::memmove(&memory_.at(out), &memory_.at(in), cli::whole_bytes(call, 1));
    spoil_({&memory_[out], cli::whole_bytes(call, 1)});
  }
  void wait() override {}
  std::vector<cli::ReducerTraffic> traffic() const override { return {}; }

 private:
  std::vector<std::byte> memory_;
  Spoil spoil_;
};

// A job of one rank, whose calls only a SpoilingBackend runs.
class LoneBenchRank {
 public:
  uint64_t wrong_after(const cli::Collective& call, Wire wire, const SpoilingBackend::Spoil& spoil) {
    const cli::BenchOptions options = {.iterations = 1, .wire = wire};
    SpoilingBackend backend(cli::memory_needed(options, {&call, 1}, 1), spoil);
    cli::RunContext run{options, backend, comm_, comm_};
    return cli::measure(call, run).out_of_place->wrong.value();
  }

 private:
  Options join_options() const {
    Options options;
    options.rank = 0;
    options.world_size = 1;
    options.servers = reducer_.address().c_str();
    options.job = "check";
    return options;
  }

  Reducer reducer_;
  Communicator comm_{join_options()};
};

TEST_CASE("the check sees one flipped bit, swapped halves and a call that did nothing") {
  LoneBenchRank rank;
  const cli::Collective call = {.dtype = GENERATE(Dtype::kUint8, Dtype::kBfloat16, Dtype::kFloat64),
                                .count = 1 << 16};
  const auto wrong_after = [&](const SpoilingBackend::Spoil& spoil) {
    return rank.wrong_after(call, Wire::kExact, spoil);
  };
  CHECK(wrong_after([](auto) {}) == 0);
  CHECK(wrong_after([](auto out) { out.back() ^= std::byte{1}; }) == 1);
  CHECK(wrong_after([](auto out) { std::ranges::rotate(out, out.begin() + std::ssize(out) / 2); }) > 60'000);
  CHECK(wrong_after(nullptr) == call.count);
}

TEST_CASE("the check wants a narrow wire's rounding, with the call's own groups, from 64 KiB up") {
  const auto format = GENERATE(values<proto::WireFormat>({{Wire::kInt8, Dtype::kFloat32},
                                                          {Wire::kInt8, Dtype::kBfloat16},
                                                          {Wire::kInt8, Dtype::kFloat16},
                                                          {Wire::kBf16, Dtype::kFloat32},
                                                          {Wire::kFp16, Dtype::kFloat32}}));
  LoneBenchRank rank;
  const size_t element = size_of(format.dtype), least = (64 << 10) / element;
  const auto wrong_after = [&](size_t count, const SpoilingBackend::Spoil& spoil) {
    return rank.wrong_after({.dtype = format.dtype, .count = count}, format.wire, spoil);
  };
  const auto round = [&](std::span<std::byte> out) {
    const std::array inputs = {reference::Bytes(out.begin(), out.end())};
    std::ranges::copy(reference::fold(format.dtype, proto::Op::kSum, inputs, format.wire), out.begin());
  };
  CHECK(wrong_after(least, round) == 0);
  CHECK(wrong_after(least + 3, round) == 0);
  CHECK(wrong_after(least, [](auto) {}) > least / 4);
  CHECK(wrong_after(least - 1, [](auto) {}) == 0);
  CHECK(wrong_after(least - 1, round) > least / 4);
  if (format.wire != Wire::kInt8) return;
  for (const size_t shift : {1, 16}) {
    const auto round_with_other_borders = [&](std::span<std::byte> out) {
      round(out.first(shift * element));
      round(out.subspan(shift * element));
    };
    CHECK(wrong_after(least, round_with_other_borders) > least / 8);
  }
}

TEST_CASE("the int8 wire's expected results are the reference's, for any nodes and any last group") {
  const std::vector<std::vector<int>> interleaved = {{0, 3}, {1, 4}, {2, 5}};
  const bool has_nodes = GENERATE(false, true);
  cli::TestPattern::Spec spec = {GENERATE(Dtype::kFloat32, Dtype::kBfloat16, Dtype::kFloat16),
                                 GENERATE(proto::Op::kSum, proto::Op::kAvg), 6, 7, Wire::kInt8};
  std::vector<std::string> hosts;
  if (has_nodes) {
    spec.nodes = interleaved;
    hosts = {"a", "b", "c", "a", "b", "c"};
  }
  for (const size_t count : {1, 34, 95, 2048}) {
    const auto values_of = [&](const cli::TestPattern& pattern) {
      reference::Bytes bytes(count * size_of(spec.dtype));
      pattern.generate(count * cli::TestPattern::kGroup, bytes);
      return bytes;
    };
    std::vector<reference::Bytes> inputs(6);
    for (int rank = 0; rank < 6; ++rank) inputs[rank] = values_of(cli::TestPattern::input(spec, rank));
    const reference::Bytes right = reference::fold_by_hosts(spec.dtype, spec.op, inputs, hosts, spec.wire);
    const std::string difference =
        reference::difference(spec.dtype, values_of(cli::TestPattern::reduction(spec)), right);
    INFO(difference);
    CHECK(difference.empty());
  }
}

TEST_CASE("values differ by rank, and between positions that are 2^32 apart") {
  const auto values = [](int rank, uint64_t first) {
    std::vector<std::byte> bytes(64);
    cli::TestPattern::input({Dtype::kUint8, proto::Op::kSum, 2, 0}, rank).generate(first, bytes);
    return bytes;
  };
  CHECK(std::set{values(0, 0), values(1, 0), values(0, uint64_t{1} << 32)}.size() == 3);
}

}  // namespace
}  // namespace allsum::test
