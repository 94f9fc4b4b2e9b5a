// Arguments, settings and the environment, as a programmer meets them.
#include <array>

#include "tests/support/catch.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/reducer.hpp"

using namespace allsum;

TEST_CASE("a bad setting is named before anything is dialled") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"ALLSUM_SERVERS", ""},
      {"ALLSUM_SERVERS", "a:b"},
      {"ALLSUM_JOB", ""},
      {"ALLSUM_JOB", std::string(201, 'x')},
      {"RANK", "2"},
      {"RANK", ""},
      {"WORLD_SIZE", "4097"},
      {"ALLSUM_TIMEOUT", "0"},
      {"ALLSUM_SILENCE", "1ms"},
      {"ALLSUM_HOST_SILENCE", "1ms"},
      {"ALLSUM_HOST_SILENCE", "25h"},
      {"ALLSUM_CHUNK", "100"},
      {"ALLSUM_WINDOW", "1"},
      {"ALLSUM_LANES", "17"},
      {"ALLSUM_THREADS", "no"},
      {"ALLSUM_WIRE", "fp8"},
      {"ALLSUM_ENCRYPT", "2"},
      {"ALLSUM_ENCRYPT", "1"},
      {"ALLSUM_LOG_LEVEL", "loud"},
      {"ALLSUM_TOKEN_FILE", "/no/such/file"},
  };
  test::Reducer reducer;
  for (const auto& [name, value] : cases) {
    test::Environment environment = {
        {"ALLSUM_SERVERS", reducer.address()}, {"ALLSUM_JOB", "j"}, {"RANK", "0"}, {"WORLD_SIZE", "1"}};
    environment[name] = value;
    const test::ScopedEnvironment scope(environment);
    allsum_comm* comm = nullptr;
    CAPTURE(name, value);
    CHECK(allsum_comm_create_from_env(&comm) == ALLSUM_INVALID_ARGUMENT);
    CHECK(comm == nullptr);
    CHECK_THAT(allsum_last_error(), Has(name) && !Has("\n"));
  }
}

TEST_CASE("a misspelt variable is pointed out once, and those of Kubernetes are not") {
  test::Reducer reducer;
  const test::ScopedEnvironment scope({{"ALLSUM_ENCRYPTION", "1"},
                                       {"ALLSUM_NET_SOCKETS", "2"},
                                       {"ALLSUM_POOL_SERVICE_HOST", "10.0.0.1"},
                                       {"ALLSUM_POOL_PORT_29600_TCP", "tcp://10.0.0.1:29600"}});
  std::vector<std::string> lines;
  allsum_set_log_callback(
      [](allsum_log_level, const char* line, void* user) {
        static_cast<std::vector<std::string>*>(user)->emplace_back(line);
      },
      &lines);
  CHECK_NOTHROW(test::Ranks(reducer.address(), 2));
  allsum_set_log_callback(nullptr, nullptr);
  CHECK(lines ==
        std::vector<std::string>{"ALLSUM_ENCRYPTION is not one of allsum's settings, and has no effect"});
}

TEST_CASE("a bad argument is named, and leaves the communicator usable") {
  test::Reducer reducer;
  test::Ranks ranks(reducer.address(), 1);
  allsum_comm* comm = ranks[0].get();
  std::array<int32_t, 4> data = {1, 2, 3, 4};
  int32_t* at = data.data();
  const auto rejected = [](allsum_status status) {
    return std::string(status == ALLSUM_INVALID_ARGUMENT ? allsum_last_error() : "");
  };

  CHECK_THAT(rejected(allsum_allreduce(nullptr, at, at, 1, ALLSUM_INT32, ALLSUM_SUM)),
             Has("communicator is NULL"));
  CHECK_THAT(rejected(allsum_allreduce(comm, nullptr, at, 1, ALLSUM_INT32, ALLSUM_SUM)), Has("`in` is NULL"));
  CHECK_THAT(rejected(allsum_allreduce(comm, at, nullptr, 1, ALLSUM_INT32, ALLSUM_SUM)),
             Has("`out` is NULL"));
  CHECK_THAT(rejected(allsum_allreduce(comm, at, at + 1, 2, ALLSUM_INT32, ALLSUM_SUM)), Has("overlap"));
  CHECK_THAT(rejected(allsum_allreduce(comm, at, at, 1, static_cast<allsum_dtype>(12), ALLSUM_SUM)),
             Has("12 is no allsum_dtype"));
  CHECK_THAT(rejected(allsum_allreduce(comm, at, at, 1, ALLSUM_INT32, static_cast<allsum_op>(5))),
             Has("5 is no allsum_op"));
  CHECK_THAT(rejected(allsum_allreduce(comm, at, at, SIZE_MAX, ALLSUM_INT32, ALLSUM_SUM)),
             Has("past the limit"));
  CHECK_THAT(rejected(allsum_broadcast(comm, at, at, 1, ALLSUM_INT32, 1)), Has("root 1"));
  CHECK_THAT(rejected(allsum_ibarrier(comm, nullptr)), Has("`ticket`"));
  CHECK_THAT(rejected(allsum_wait(comm, 1)), Has("ticket"));

  CHECK(allsum_allreduce(comm, nullptr, nullptr, 0, ALLSUM_INT32, ALLSUM_SUM) == ALLSUM_OK);
  ranks[0].allreduce(at, at + 2, 2);
  CHECK(data == std::array<int32_t, 4>{1, 2, 1, 2});
}

TEST_CASE(
    "the n-th communicator of a rank meets the n-th of the others, whatever order they list the pool in") {
  test::Pool pool(2);
  const test::ScopedEnvironment scope(test::Environment{{"ALLSUM_JOB", test::unique_job()}});
  const std::array<std::string, 2> servers = {pool.servers(),
                                              " " + pool[1].address() + " , " + pool[0].address() + ","};
  std::array<std::array<int, 2>, 2> values = {{{1, 10}, {2, 20}}};
  const auto outcomes = test::on_each_rank(2, [&](int rank) {
    Options options = test::options_for(servers[rank], "", rank, 2);
    options.job = nullptr;
    std::array<Communicator, 2> comms = {Communicator(options), Communicator(options)};
    // In opposite orders.
    const Request first = comms[rank].iallreduce(&values[rank][rank], &values[rank][rank], 1);
    comms[1 - rank].allreduce(&values[rank][1 - rank], &values[rank][1 - rank], 1);
    first.wait();
  });
  const std::string errors = outcomes[0].error + outcomes[1].error;
  CAPTURE(errors);
  CHECK(errors.empty());
  CHECK(values == std::array<std::array<int, 2>, 2>{{{3, 30}, {3, 30}}});
}

TEST_CASE("counters fill no more than the caller's struct") {
  test::Reducer reducer;
  test::Ranks ranks(reducer.address(), 1);
  ranks[0].barrier();
  allsum_counters older{.size = offsetof(allsum_counters, bytes_sent), .bytes_sent = 77};
  REQUIRE(allsum_comm_counters(ranks[0].get(), &older) == ALLSUM_OK);
  CHECK(older.calls == 1);
  CHECK(older.bytes_sent == 77);
  CHECK(ranks[0].reducer_counters(0).address == reducer.address());
  CHECK_THROWS_WITH(ranks[0].reducer_counters(1), Has("outside the pool"));
}

TEST_CASE("a measurement gives all ranks one rate, and leaves the communicator in order") {
  test::Pool pool(2);
  test::Ranks ranks(pool.servers(), 3);
  // No pool fills the second link, so it takes every step.
  const double link_rate = GENERATE(1.0, 1e15);
  std::array<double, 3> rates{};
  std::array<allsum_status, 3> statuses{};
  std::array<int, 3> values = {1, 20, 300};
  test::on_each_rank(3, [&](int rank) {
    statuses[rank] = allsum_comm_measure(ranks[rank].get(), link_rate, 1'000'000, 0.001, &rates[rank]);
    ranks[rank].allreduce(&values[rank], &values[rank], 1);
  });
  CHECK(statuses == std::array{ALLSUM_OK, ALLSUM_OK, ALLSUM_OK});
  CHECK((rates[0] > 0 && rates[0] == rates[1] && rates[0] == rates[2]));
  CHECK(values == std::array{321, 321, 321});
  CHECK(ranks[0].counters().zero_bytes_skipped < 1000);
}

TEST_CASE("a measurement refuses bad arguments, and reports a lost rank") {
  test::Reducer reducer;
  test::Ranks ranks(reducer.address(), 2);
  double rate = 0;
  CHECK(allsum_comm_measure(ranks[0].get(), 0, 1 << 20, 0.1, &rate) == ALLSUM_INVALID_ARGUMENT);
  CHECK(allsum_comm_measure(ranks[0].get(), 1, 100, 0.1, &rate) == ALLSUM_INVALID_ARGUMENT);
  CHECK(allsum_comm_measure(ranks[0].get(), 1, 1 << 20, 0, &rate) == ALLSUM_INVALID_ARGUMENT);
  CHECK(allsum_comm_measure(ranks[0].get(), 1, 1 << 20, 0.1, nullptr) == ALLSUM_INVALID_ARGUMENT);
  allsum_comm_abort(ranks[1].get());
  CHECK(allsum_comm_measure(ranks[0].get(), 1, 1 << 20, 0.1, &rate) == ALLSUM_PEER_LOST);
}
