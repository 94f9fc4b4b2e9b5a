// Cases of the roll call that a running job reaches only in a narrow window.
#include "client/cuda/roll_call.hpp"

#include "tests/support/catch.hpp"

using namespace allsum::cuda;

TEST_CASE("a node that a rail has settled without stays only if it is not ahead of the others") {
  const uint64_t its_calls = GENERATE(4, 5);
  std::vector<Candidate> all;
  all.reserve(6);
  for (int rank = 0; rank < 6; ++rank) {
    const bool has_stalled = rank >= 4;
    all.push_back({.peer = {.host = static_cast<uint64_t>(rank / 2)},
                   .rank = rank,
                   .world_size = 6,
                   .local_size = 2,
                   .good_calls = has_stalled ? its_calls : 4,
                   .blamed = has_stalled ? -1 : 5});
  }
  for (int rank = 0; rank < 6; ++rank)
    CHECK(objection_to(all, rank).has_value() == (rank >= 4 && its_calls == 5));
}
