// A bit changes between a worker and a reducer, and the job neither dies of it nor gets a wrong sum.
#include "proto/chunk.hpp"
#include "tests/faults/fixtures.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;

namespace {

void check_resent(Ranks& ranks, const Warnings& warnings, const Relay& relay) {
  INFO(warnings.all());
  REQUIRE_FALSE(relay.has_flip_pending());
  REQUIRE(std::ranges::count(warnings.all(), '\n') == 1);
  CHECK_THAT(warnings.all(), Has(relay.address()) && Has("checksum"));
  for (int rank = 0; rank < ranks.size(); ++rank) CHECK(ranks[rank].counters().failovers == 0);
}

}  // namespace

TEST_CASE("a flipped bit in any byte of a handshake or first message costs one warning and no reducer") {
  // A lone rank with one lane dials its control connection first.
  const size_t connection = GENERATE(0, 1);
  const Relay::Direction direction = GENERATE(Relay::kUp, Relay::kDown);
  const Reducer reducer({"--threads", "1"}, {{"ALLSUM_TOKEN", "secret"}});
  const ScopedEnvironment token(Environment{{"ALLSUM_TOKEN", "secret"}});
  const InputTable table(1);
  for (size_t offset = 0; offset < 140; ++offset) {
    // Each bit of the first length, since no checksum covers that.
    for (const size_t bit :
         offset < 2 ? std::vector<size_t>{0, 1, 2, 3, 4, 5, 6, 7} : std::vector{offset % 8}) {
      CAPTURE(connection, direction, offset, bit);
      const Warnings warnings;
      Relay relay(reducer.address());
      relay.flip({.connection = connection, .direction = direction, .offset = offset, .bit = bit});
      Ranks ranks(relay.address(), 1);
      CallOnAllRanks(ranks, table, {100}).finish();
      check_resent(ranks, warnings, relay);
    }
  }
}

TEST_CASE("a flipped bit in a chunk's header, block mask or values is sent again") {
  const Relay::Direction direction = GENERATE(Relay::kUp, Relay::kDown);
  // The call's count, the chunk's length, its mask, its checksum, and a value.
  const size_t offset = GENERATE(as<size_t>{}, 16, 33, 36, 41, proto::kHeaderBytes + 1001);
  CAPTURE(direction, offset);
  RelayedJob job(2, 3);
  job.pool.relay(0).flip_on_lane(1, direction, offset);
  check_allreduce(job.ranks);
  check_resent(job.ranks, job.warnings, job.pool.relay(0));
}

TEST_CASE("under encryption a flipped bit is sent again too") {
  const Relay::Direction direction = GENERATE(Relay::kUp, Relay::kDown);
  CAPTURE(direction);
  const ScopedEnvironment settings({{"ALLSUM_TOKEN", "secret"}, {"ALLSUM_ENCRYPT", "1"}});
  const Warnings warnings;
  RelayedPool pool(1);
  pool.relay(0).flip({.connection = 1, .direction = direction, .offset = 5000});
  Ranks ranks = running_job(pool.servers(), 1);
  check_resent(ranks, warnings, pool.relay(0));
}

TEST_CASE("a path that keeps damaging chunks is given up") {
  RelayedJob job(2, 2, {{"ALLSUM_SILENCE", "30"}});
  for (int flip = 0; flip < 3; ++flip) {
    CHECK(job.ranks[1].counters().failovers == 0);
    job.pool.relay(0).flip_on_lane(1, Relay::kDown, 2000);
    check_allreduce(job.ranks);
  }
  CHECK(job.ranks[1].counters().failovers == 1);
  CHECK_THAT(job.warnings.all(),
             Has(job.pool.relay(0).address() + " is out of use (a chunk came from it with a bad checksum)"));
}
