#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "client/cli/bench/measure.hpp"
#include "client/cli/bench/pattern.hpp"
#include "tests/cli/command_line.hpp"
#include "tests/support/reducer.hpp"

namespace allsum::test {
namespace {

using nlohmann::json;
using proto::Dtype;

json bench(const std::string& flags, const Environment& environment = {}) {
  return json::parse(succeeds(allsum_with("bench --json " + flags), environment));
}

TEST_CASE("bench checks every collective, type and operator") {
  const json report = bench("--workers 3 --collective all -d all -o all -r 2 --sizes 5000 -n 1 -w 0 -m 2");
  CHECK(report["wrong"] == 0);
  std::set<std::string> rows;
  for (const json& row : report["results"]) {
    rows.insert(json::array({row["collective"], row["type"], row["redop"]}).dump());
  }
  CHECK(rows.size() == 3 * 12 * 5 + 2 * 12 + 1);
}

TEST_CASE("bench expects a half-width wire's rounding") {
  const std::string wire = GENERATE("bf16", "fp16");
  const std::string flags = "--workers 3 --collective all -o sum,avg,max --sizes 5000 -n 1";
  CHECK(bench(flags, {{"ALLSUM_WIRE", wire}})["wrong"] == 0);
}

TEST_CASE("bench prints nccl-tests' columns") {
  std::istringstream out(
      succeeds(allsum_with("bench -b 8 -e 2M -f 512 -g 1 -t 1 -G 0 -d half -n 12 -z 3 -a 3")));
  std::vector<Words> rows;
  for (std::string line; std::getline(out, line);) {
    if (!line.starts_with('#')) rows.push_back(split(line));
  }
  REQUIRE(rows.size() == 3);
  const Words& last = rows[2];
  REQUIRE(last.size() == 13);
  CHECK(Words(&last[0], &last[5]) == Words{"2097152", "1048576", "half", "sum", "-1"});
  for (const size_t time : {5, 9}) {
    CHECK(std::abs(std::stod(last[time + 1]) - 2097.152 / std::stod(last[time])) < 0.002);
    CHECK(std::abs(std::stod(last[time + 2]) - 1.5 * std::stod(last[time + 1])) < 0.002);
    CHECK(last[time + 3] == "0");
  }
  CHECK_THAT(out.str(), Has("# Out of bounds values : 0 OK") && Has("# Avg bus bandwidth"));
}

TEST_CASE("bench runs its workers on a named pool and reports each reducer's bytes") {
  const Environment token = {{"ALLSUM_TOKEN", "the pool's secret"}};
  const Pool pool(2, {}, token);
  // Repeated in place by four ranks, 8-bit sums would soon be zeros, which are not sent.
  const json report = bench("--sizes 1M -d uint8 -n 6 --in-place --servers " + pool.servers(), token);
  const json& row = report["results"][0];
  CHECK(row["out_of_place"].is_null());
  CHECK(row["in_place"]["p50_seconds"] > 0);
  REQUIRE(report["reducers"].size() == 2);
  uint64_t sent = 0;
  for (const json& reducer : report["reducers"]) {
    CHECK_THAT(pool.servers(), Has(reducer["address"]));
    CHECK(reducer["bytes_received"] > 0);
    sent += reducer["bytes_sent"].get<uint64_t>();
  }
  CHECK(sent == uint64_t{4} * 6 << 20);
}

TEST_CASE("bench is one worker under mpirun") {
  if (Process({"sh", "-c", "command -v mpirun.openmpi"}).wait() != 0) {
    std::puts("skipped: Open MPI is not installed");
    std::exit(77);
  }
  const Reducer reducer;
  Words command =
      split("mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3");
  for (const std::string& word : allsum_with("bench --json --sizes 64K -n 2")) command.push_back(word);
  const json report = json::parse(succeeds(command, {{"ALLSUM_SERVERS", reducer.address()}}));
  CHECK(report["workers"] == 3);
  CHECK(report["wrong"] == 0);
}

TEST_CASE("bench starts its own workers from a shell that is a launcher's only rank") {
  const Environment shell = {{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}};
  const json report = bench("--workers 3 --sizes 1K -n 1 -d bf16", shell);
  CHECK(report["workers"] == 3);
  CHECK(report["results"][0]["type"] == "bfloat16");
}

TEST_CASE("bench fails when a rank sends other values than the rest expect") {
  const std::string kind = GENERATE("all-reduce", "reduce-scatter", "all-gather", "broadcast", "reduce");
  const std::string script = "exec \"$0\" bench --sizes 4K -n 1 --seed $RANK --collective " + kind;
  Process run(allsum_with("run -n 2 --reducers 1 -- sh -c", {script, built("bin/allsum")}));
  CHECK(run.wait() == 1);
  CHECK_THAT(run.out(), Has("FAILED"));
  CHECK_THAT(run.err(), Has("values were wrong"));
}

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

TEST_CASE("bench names a mistake in one line") {
  fails_naming("--frobnicate", "bench --frobnicate");
  fails_naming("-b/--minbytes", "bench -b lots");
  fails_naming("-e", "bench -b 2M -e 1M");
  fails_naming("-i/--stepbytes", "bench -i 0");
  fails_naming("rows", "bench -b 1 -e 1G -i 1");
  fails_naming("-d/--datatype", "bench -d float,quad");
  fails_naming("-r/--root", "bench --workers 2 -r 2");
  fails_naming("-g/--ngpus", "bench -g 8");
  fails_naming("this machine has", "bench -b 1T --workers 64");
  fails_naming("--servers", "bench --servers 127.0.0.1:99999");
  fails_naming("/nonexistent/out.json", "bench -b 1K -J /nonexistent/out.json", {}, 1);
  fails_naming("ALLSUM_CHUNK", "bench -b 1K", {{"ALLSUM_CHUNK", "lots"}});  // which only the ranks read
  fails_naming("ALLSUM_WIRE", "bench", {{"ALLSUM_WIRE", "fp4"}});
  fails_naming("RANK", "bench", {{"RANK", "2"}, {"WORLD_SIZE", "2"}});
  fails_naming("ALLSUM_SERVERS", "bench", {{"RANK", "1"}, {"WORLD_SIZE", "2"}});
}

}  // namespace
}  // namespace allsum::test
