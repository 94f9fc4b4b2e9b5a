// What the amount of encrypted traffic tells of the data.
#include <array>

#include "tests/support/catch.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/reducer.hpp"

using namespace allsum;

namespace {

constexpr size_t kCount = 20'001;

using Collective = std::function<void(Communicator&, const float* in, float* out)>;
using Traffic = std::array<uint64_t, 2>;  // bytes sent and received

const std::map<std::string, Collective> kCollectives = {
    {"all-reduce", [](auto& comm, auto in, auto out) { comm.allreduce(in, out, kCount); }},
    {"reduce-scatter", [](auto& comm, auto in, auto out) { comm.reduce_scatter(in, out, kCount); }},
    {"reduce", [](auto& comm, auto in, auto out) { comm.reduce(in, out, kCount, ALLSUM_SUM, 0); }},
    {"all-gather", [](auto& comm, auto in, auto out) { comm.allgather(in, out, kCount); }},
    {"broadcast", [](auto& comm, auto in, auto out) { comm.broadcast(in, out, kCount, 0); }}};

// Each rank's traffic in one call on inputs that are all `value`.
std::array<Traffic, 2> traffic(const std::array<Communicator*, 2>& comms, const Collective& call,
                               float value) {
  std::array<Traffic, 2> result{};
  const auto outcomes = test::on_each_rank(2, [&](int rank) {
    const std::vector<float> in(2 * kCount, value);
    std::vector<float> out(in.size());
    const allsum_counters before = comms[rank]->counters();
    call(*comms[rank], in.data(), out.data());
    comms[rank]->barrier();
    const allsum_counters after = comms[rank]->counters();
    result[rank] = {after.bytes_sent - before.bytes_sent, after.bytes_received - before.bytes_received};
  });
  CAPTURE(outcomes[0].error, outcomes[1].error);
  REQUIRE((outcomes[0].status == ALLSUM_OK && outcomes[1].status == ALLSUM_OK));
  return result;
}

}  // namespace

TEST_CASE("with encryption, zeros make as much traffic as other data unless the user says otherwise") {
  const auto chunks = test::fixed_chunks();
  const std::string skips = GENERATE("", "1");
  const test::ScopedEnvironment scope({{"ALLSUM_TOKEN", "secret"},
                                       {"ALLSUM_ENCRYPT", "1"},
                                       {"ALLSUM_SKIP_ZEROS", skips},
                                       {"ALLSUM_WIRE", GENERATE("exact", "bf16", "int8")}});
  const test::Pool pool(2);
  test::Ranks ranks(pool.servers(), 2);
  for (const auto& [name, call] : kCollectives) {
    CAPTURE(name, skips);
    const bool alike = traffic({&ranks[0], &ranks[1]}, call, 0) == traffic({&ranks[0], &ranks[1]}, call, 1);
    CHECK(alike == skips.empty());
  }
}

TEST_CASE("beside a plain rank, an encrypted rank's traffic tells nothing of its own data or of a sum") {
  const auto chunks = test::fixed_chunks();
  // Set from the start, since ThreadSanitizer cannot see that growing the environment later is safe.
  const test::ScopedEnvironment plain_at_first({{"ALLSUM_TOKEN", "secret"}, {"ALLSUM_ENCRYPT", "0"}});
  test::Reducer reducer;
  const std::string job = test::unique_job();
  const auto join = [&](int rank) {
    return Communicator(test::options_for(reducer.address(), job, rank, 2));
  };
  auto joining = std::async(std::launch::async, join, 1);
  reducer.wait_for_metric("allsum_jobs", 1);  // so rank 1 has read the environment
  const test::ScopedEnvironment encrypt(test::Environment{{"ALLSUM_ENCRYPT", "1"}});
  Communicator encrypted = join(0);
  Communicator plain = joining.get();
  for (const auto& [name, call] : kCollectives) {
    CAPTURE(name);
    const Traffic zeros = traffic({&encrypted, &plain}, call, 0)[0];
    const Traffic ones = traffic({&encrypted, &plain}, call, 1)[0];
    CHECK(zeros[0] == ones[0]);
    // An all-gather brings the plain rank's part as that rank sent it, in the clear.
    if (name != "all-gather") CHECK(zeros[1] == ones[1]);
  }
  CHECK(plain.counters().zero_bytes_skipped > 0);
}
