// The benchmark's check of results. tests/plan/test_bench.py runs the command itself.
#include <cstring>
#include <set>

#include "client/cli/bench/measure.hpp"
#include "client/cli/bench/pattern.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/reducer.hpp"

namespace allsum::test {
namespace {

using proto::Dtype;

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

TEST_CASE("the check sees one flipped bit, swapped halves and a call that did nothing") {
  const Reducer reducer;
  Options join_options;
  join_options.rank = 0;
  join_options.world_size = 1;
  join_options.servers = reducer.address().c_str();
  join_options.job = "check";
  Communicator comm(join_options);

  const cli::Collective call = {.dtype = GENERATE(Dtype::kUint8, Dtype::kBfloat16, Dtype::kFloat64),
                                .count = 1 << 16};
  const cli::BenchOptions options = {.iterations = 1};
  const auto wrong_after = [&](const SpoilingBackend::Spoil& spoil) {
    SpoilingBackend backend(cli::memory_needed(options, {&call, 1}, 1), spoil);
    cli::RunContext run{options, backend, comm, comm};
    return cli::measure(call, run).out_of_place->wrong.value();
  };
  CHECK(wrong_after([](auto) {}) == 0);
  CHECK(wrong_after([](auto out) { out.back() ^= std::byte{1}; }) == 1);
  CHECK(wrong_after([](auto out) { std::ranges::rotate(out, out.begin() + std::ssize(out) / 2); }) > 60'000);
  CHECK(wrong_after(nullptr) == call.count);
}

TEST_CASE("values differ by rank, and between positions that are 2^32 apart") {
  const auto values = [](int rank, uint64_t first) {
    std::vector<std::byte> bytes(64);
    cli::TestPattern::input({Dtype::kUint8, proto::Op::kSum, 2, 0, Dtype::kUint8}, rank)
        .generate(first, bytes);
    return bytes;
  };
  CHECK(std::set{values(0, 0), values(1, 0), values(0, uint64_t{1} << 32)}.size() == 3);
}

}  // namespace
}  // namespace allsum::test
