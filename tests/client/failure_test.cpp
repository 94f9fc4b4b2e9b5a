// The ranks, reducer and call of a failure, and the labels that its message shows for the ranks.
#include <array>

#include "tests/support/catch.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/reducer.hpp"

using namespace allsum;

namespace {

constexpr std::array kLabels = {0, 8, 16};

void add_labels(Options& options) { options.rank_labels = kLabels.data(); }

// The first `ranks` of a job of three each create a communicator, with options that `change` has adjusted.
std::vector<Error> creation_errors(const test::Reducer& reducer, int ranks, void (*change)(Options&)) {
  const std::string job = test::unique_job();
  std::vector<Error> errors(ranks, Error(ALLSUM_OK, ""));
  test::on_each_rank(ranks, [&](int rank) {
    Options options = test::options_for(reducer.address(), job, rank, 3);
    add_labels(options);
    change(options);
    try {
      const Communicator comm(options);
    } catch (const Error& error) {
      errors[rank] = error;
    }
  });
  return errors;
}

void check_error(const Error& error, allsum_status status, const std::vector<int>& ranks,
                 const std::string& reducer, allsum_ticket call, const std::string& words) {
  CHECK_THAT(error.what(), Has(words));
  CHECK(error.status() == status);
  CHECK(error.ranks() == ranks);
  CHECK(error.reducer() == reducer);
  CHECK(error.call() == call);
}

}  // namespace

TEST_CASE("a communicator says which ranks and which call ended it") {
  test::Reducer reducer;
  test::Ranks ranks(reducer.address(), 3, add_labels);
  ranks.run([](Communicator& comm, int) { comm.barrier(); });
  check_error(Error::of(ranks[0].get()), ALLSUM_OK, {}, "", 0, "");

  SECTION("a call differs") {
    ranks.attempt([](Communicator& comm, int rank) {
      int value = 0;
      comm.broadcast(&value, &value, 1, rank == 0 ? 1 : 2);
    });
    for (const int rank : {0, 1, 2}) {
      check_error(Error::of(ranks[rank].get()), ALLSUM_MISMATCH, {0}, "", 2,
                  "root 8; rank 8 and rank 16 asked for broadcast of 1 int32 with root 16");
    }
  }
  SECTION("more ranks are to blame than the caller has room for") {
    ranks.attempt([](Communicator& comm, int rank) {
      std::array<int, 2> values{};
      comm.allreduce(values.data(), values.data(), rank);
    });
    allsum_failure failure{sizeof failure};
    std::array<int, 2> blamed = {-1, -1};
    REQUIRE(allsum_comm_failure(ranks[0].get(), &failure, blamed.data(), 1) == ALLSUM_OK);
    CHECK(failure.rank_count == 2);
    CHECK(blamed == std::array{1, -1});
    CHECK(allsum_comm_failure(ranks[0].get(), &failure, nullptr, 1) == ALLSUM_INVALID_ARGUMENT);
  }
  SECTION("a rank aborts") {
    ranks[2].abort();
    CHECK_THROWS(ranks[0].barrier());
    check_error(Error::of(ranks[2].get()), ALLSUM_ABORTED, {}, "", 0, "aborted");
    check_error(Error::of(), ALLSUM_PEER_LOST, {2}, "", 0, "rank 16 gave up");
  }
  SECTION("a rank closes") {
    ranks.destroy(1);
    CHECK_THROWS(ranks[0].barrier());
    check_error(Error::of(), ALLSUM_PEER_LOST, {1}, "", 0, "rank 8 has left");
    CHECK_THROWS(ranks[0].reducer_counters(1));
    check_error(Error::of(), ALLSUM_INVALID_ARGUMENT, {}, "", 0, "outside the pool");
  }
}

TEST_CASE("a creation that fails says which ranks and which reducer") {
  test::Reducer reducer;
  SECTION("two processes claim a rank") {
    for (const Error& error : creation_errors(reducer, 2, [](Options& options) { options.rank = 1; }))
      check_error(error, ALLSUM_MISMATCH, {1}, reducer.address(), 0, "two processes claim rank 8");
  }
  SECTION("the reducer refuses") {
    check_error(creation_errors(reducer, 1, [](Options& options) { options.token = "unasked for"; })[0],
                ALLSUM_REFUSED, {}, reducer.address(), 0, "token");
  }
}

TEST_CASE("options from an older or a newer header are read as far as they are known") {
  test::Reducer reducer;
  const std::string job = test::unique_job();
  struct {
    allsum_options known;
    uint64_t added = 0;
  } options{test::options_for(reducer.address(), job, 0, 1)};
  const int bad_label = -1;
  options.known.rank_labels = &bad_label;
  CHECK_THROWS_WITH(Communicator(options.known), Has("options.rank_labels"));
  options.known.size = offsetof(allsum_options, rank_labels);
  CHECK_NOTHROW(Communicator(options.known));
  options.known.size -= 8;
  CHECK_THROWS_WITH(Communicator(options.known), Has("ALLSUM_OPTIONS_INIT"));

  options.known.rank_labels = nullptr;
  options.known.size = sizeof options;
  CHECK_NOTHROW(Communicator(options.known));
  options.added = 1;
  CHECK_THROWS_WITH(Communicator(options.known), Has("upgrade"));
}
