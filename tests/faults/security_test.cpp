// Tokens, TLS, strangers and limits, on reducers that the test starts on loopback.
#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <random>

#include "common/base/text.hpp"
#include "proto/chunk.hpp"
#include "tests/faults/fixtures.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/raw_connection.hpp"

using namespace allsum;
using namespace allsum::test;
using namespace std::string_literals;

namespace {

constexpr const char* kToken = "c0ffee-correct-horse-battery";
Environment with_token() { return {{"ALLSUM_TOKEN", kToken}}; }

// Why a job of one was refused.
std::string refusal(const std::string& servers, const char* token = nullptr) {
  const Outcome outcome =
      outcome_of([&] { Ranks(servers, 1, [token](Options& options) { options.token = token; }); });
  INFO(outcome.error);
  CHECK(outcome.status == ALLSUM_REFUSED);
  return outcome.error;
}

bool carried(const Relay& relay, std::string_view bytes) {
  for (const Relay::Direction direction : {Relay::kUp, Relay::kDown}) {
    for (const std::string& stream : relay.recording(direction)) {
      if (stream.find(bytes) != std::string::npos) return true;
    }
  }
  return false;
}

std::string_view sample_of(const reference::Bytes& values) {
  return {reinterpret_cast<const char*>(&values[64]), 32};
}

proto::Join lone_join() {
  return {.job = unique_job(),
          .rank_incarnation = 1,
          .world_size = 1,
          .chunk_bytes = 1024,
          .window = 4,
          .silence_ms = 60'000};
}

RawConnection begin_with(const Reducer& reducer, const proto::Message& first_after_handshake) {
  RawConnection connection(reducer.address());
  connection.shake_hands();
  connection.send(first_after_handshake);
  return connection;
}

// How often the thread that accepts connections has gone to sleep, which a spinning one never does.
uint64_t control_thread_sleeps(const Reducer& reducer) {
  const std::string status = reducer.thread_file("allsum-control", "status");
  return std::stoull(status.substr(status.find(':', status.find("\nvoluntary_ctxt_switches")) + 1));
}

ptrdiff_t open_descriptors(Reducer& reducer) {
  return std::distance(std::filesystem::directory_iterator(cat("/proc/", reducer.process().pid(), "/fd")),
                       {});
}

}  // namespace

TEST_CASE("a wrong, missing or unexpected token is refused, and no text shows a token") {
  Reducer guarded({"--log-level", "debug"}, with_token());
  const Reducer open;
  const std::string wrong = refusal(guarded.address(), "another-secret");
  CHECK_THAT(wrong, Has("wrong token") && Has(guarded.address()));
  CHECK_THAT(refusal(guarded.address()), Has("needs a token"));
  CHECK_THAT(refusal(open.address(), kToken), Has("the reducer has none"));

  guarded.process().wait_for_output("wrong token");
  const std::string shown = wrong + guarded.process().err() + guarded.get("/metrics") +
                            guarded.thread_file("allsum-control", "cmdline");
  CHECK_THAT(shown, !Has(kToken) && !Has("another-secret"));
}

TEST_CASE("the token never crosses the wire, and a recorded handshake is of no use") {
  const ScopedEnvironment token(with_token());
  RelayedPool pool(1);
  pool.relay(0).start_recording();
  Ranks ranks = running_job(pool.servers(), 2);
  CHECK_FALSE(carried(pool.relay(0), kToken));

  RawConnection replayer(pool[0].address());
  replayer.send_bytes(pool.relay(0).recording(Relay::kUp).at(0));
  CHECK_THAT(replayer.await<proto::Refusal>().reason, Has("wrong token"));
  check_allreduce(ranks);
}

TEST_CASE("a worker tells nothing to a reducer that cannot prove the token") {
  const net::Fd listener = net::listen_on(address_of("127.0.0.1:0"));
  auto told = std::async(std::launch::async, [&listener] {
    RawConnection impostor(listener);
    impostor.await<proto::Open>();
    impostor.send(proto::Challenge{.features = proto::kHasToken});
    impostor.send(impostor.await<proto::Proof>());  // the worker's own proof is the best that it has
    return impostor.await_close();
  });
  CHECK_THAT(refusal(net::to_string(net::local_address(listener)), kToken), Has("wrong token"));
  CHECK(told.get().empty());
}

TEST_CASE("with encryption, and only with it, neither values nor the job's name show on the wire") {
  const bool encrypts = GENERATE(false, true);
  CAPTURE(encrypts);
  const ScopedEnvironment settings({{"ALLSUM_TOKEN", kToken}, {"ALLSUM_ENCRYPT", encrypts ? "1" : "0"}});
  RelayedPool pool(1);
  pool.relay(0).start_recording();
  const std::string job = unique_job();
  Ranks ranks(pool.servers(), 2, {}, job);
  const InputTable table(2, proto::Dtype::kInt64);
  CallOnAllRanks(ranks, table, {100'000}).finish();
  CHECK(carried(pool.relay(0), sample_of(table.inputs[1])) == !encrypts);
  CHECK(carried(pool.relay(0), sample_of(table.folded)) == !encrypts);
  CHECK(carried(pool.relay(0), job) == !encrypts);
  // The extension of a ServerHello that selects TLS 1.3.
  CHECK(carried(pool.relay(0), "\x00\x2b\x00\x02\x03\x04"s) == encrypts);
}

TEST_CASE("a reducer that requires encryption refuses a worker without it") {
  const Reducer reducer({"--require-encryption"}, with_token());
  CHECK_THAT(refusal(reducer.address(), kToken), Has("ALLSUM_ENCRYPT=1"));
  const ScopedEnvironment encrypt(Environment{{"ALLSUM_ENCRYPT", "1"}});
  Ranks ranks(reducer.address(), 2, [](Options& options) { options.token = kToken; });
  check_allreduce(ranks);
}

TEST_CASE("strangers are disconnected, silent ones at a deadline, and a job does not notice") {
  Reducer reducer;
  Ranks ranks(reducer.address(), 2);
  std::string noise(100'000, '\0');
  std::ranges::generate(noise, [random = std::mt19937(7)]() mutable { return static_cast<char>(random()); });
  const std::vector<std::string> openings = {
      "", "\x21\x00"s, "GET / HTTP/1.1\r\n\r\n", "\xff\xff\xff\xff", "\x01\x00\x00\x00\xee"s, noise};
  std::deque<RawConnection> strangers;
  for (const std::string& bytes : openings) {
    strangers.emplace_back(reducer.address()).send_bytes(bytes);
    strangers.emplace_back(reducer.address()).shake_hands();
    strangers.back().send_bytes(bytes);
  }
  strangers.push_back(begin_with(reducer, proto::Heartbeat{}));
  strangers.push_back(begin_with(reducer, proto::Attach{1, 0, 0}));
  check_allreduce(ranks);
  for (RawConnection& stranger : strangers) stranger.await_close();
  check_allreduce(ranks);
  CHECK(ranks[0].counters().failovers == 0);
  reducer.process().wait_for_output("no handshake in time");
  reducer.process().wait_for_output("does not speak allsum's protocol");
}

TEST_CASE("before the handshake a reducer makes no room for a long message") {
  Reducer reducer;
  RawConnection stranger(reducer.address());
  stranger.send_bytes("\x00\x04\x00\x00"s);  // 1,024 bytes are to follow, as a worker's Join may have
  stranger.await_close();
  CHECK_NOTHROW(reducer.process().wait_for_output("does not speak allsum's protocol"));
}

TEST_CASE("a crowd of connections that are silent or very slow keeps no worker out") {
  const bool trickles = GENERATE(false, true);
  CAPTURE(trickles);
  Reducer reducer({"--memory", "32M"});
  std::deque<RawConnection> crowd;
  for (int count = 0; count < 80; ++count) {
    crowd.emplace_back(reducer.address());
    if (trickles) crowd.back().send_bytes("\xc8\x00\x00\x00"s);  // a message of 200 bytes is to follow
  }
  auto joining = std::async(std::launch::async, [&] { return Ranks(reducer.address(), 2); });
  while (joining.wait_for(Seconds(0.3)) != std::future_status::ready) {
    for (RawConnection& caller : crowd) caller.send_bytes(trickles ? "x" : "");
  }
  // Room was made for the workers; they did not have to wait for the crowd's deadline.
  reducer.process().wait_for_output("joined");
  CHECK_THAT(reducer.process().err(), !Has("no handshake in time"));
  Ranks ranks = joining.get();
  check_allreduce(ranks);
  CHECK(ranks[0].counters().failovers == 0);
}

TEST_CASE("a reducer that is slow itself does not evict a waiting worker to make room") {
  constexpr int kMostPending = 64;  // with this --memory
  Reducer reducer({"--memory", "32M"});
  const ptrdiff_t before = open_descriptors(reducer);
  RawConnection worker(reducer.address());
  std::deque<RawConnection> crowd;
  for (int count = 0; count < kMostPending + 10; ++count) crowd.emplace_back(reducer.address());
  wait_until("the reducer to be full", [&] { return open_descriptors(reducer) >= before + kMostPending; });
  reducer.process().signal(SIGSTOP);
  worker.send_open();
  sleep_for(1.1);  // past the time that a pending connection has for a step
  reducer.process().signal(SIGCONT);
  worker.shake_hands();
  worker.send(lone_join());
  CHECK_NOTHROW(worker.await<proto::Report>());
}

TEST_CASE("a malformed chunk ends only the job that sent it") {
  const Reducer reducer;
  Ranks bystanders(reducer.address(), 2);
  RawConnection control = begin_with(reducer, lone_join());
  control.send(proto::ViewAck{proto::View{{{control.reducer()}}}});
  RawConnection lane = begin_with(reducer, proto::Attach{control.await<proto::Start>().session});
  proto::ChunkHeader header{.call = {.root = 7}, .form = proto::Form::kInput};
  seal(header, nullptr);
  lane.send_bytes({reinterpret_cast<const char*>(&header), sizeof header});
  lane.read_exactly(std::as_writable_bytes(std::span(&header, 1)));
  std::vector<std::byte> fault(header.bytes);
  lane.read_exactly(fault);
  CHECK(proto::decode_fault(fault).value().malformed == proto::Ranks{0});
  check_allreduce(bystanders);
  control.send(proto::Open{});
  CHECK_THAT(control.await<proto::Refusal>().reason, Has("no place in the protocol"));
  check_allreduce(bystanders);
}

TEST_CASE("a worker of another protocol version is told so") {
  const Reducer reducer;
  RawConnection caller(reducer.address());
  caller.send(proto::Open{.oldest_version = 900, .newest_version = 901});
  CHECK_THAT(caller.await<proto::Refusal>().reason,
             Has("versions 900 to 901") && Has("upgrade allsum on the reducers"));
}

TEST_CASE("a job past a limit is refused with the limit") {
  const Reducer reducer({"--max-jobs", "1", "--memory", "64M"});
  const auto reason = [&](const std::function<void(proto::Join&)>& change) {
    proto::Join join = lone_join();
    change(join);
    return begin_with(reducer, join).await<proto::Refusal>().reason;
  };
  CHECK_THAT(reason([](proto::Join& join) { join.world_size = 4097; }), Has("4096"));
  CHECK_THAT(reason([](proto::Join& join) { join.rank = 1; }), Has("the rank is 1"));
  CHECK_THAT(reason([](proto::Join& join) { join.job = std::string(257, 'j'); }), Has("256"));
  CHECK_THAT(reason([](proto::Join& join) { join.own_reducer.secret = std::string(33, 's'); }), Has("32"));
  CHECK_THAT(reason([](proto::Join& join) { join.chunk_bytes = 1 << 30; }), Has("chunk size"));
  CHECK_THAT(reason([](proto::Join& join) { join.world_size = 4096; }), Has("--memory"));

  std::optional<Ranks> first(std::in_place, reducer.address(), 1);
  CHECK_THAT(refusal(reducer.address()), Has("--max-jobs"));
  first.reset();
  reducer.wait_for_metric("allsum_jobs", 0);
  Ranks next(reducer.address(), 1);
}

TEST_CASE("memory for TLS is set aside whichever rank asks for it") {
  const Reducer reducer({"--threads", "1"}, with_token());
  const auto reserved_with = [&](std::array<const char*, 2> encrypts) {
    reducer.wait_for_metric("allsum_jobs", 0);
    const std::string job = unique_job();
    std::deque<WorkerProcess> workers;
    for (const int rank : {0, 1}) {
      workers.emplace_back(reducer.address(), job, rank, 2,
                           Environment{{"ALLSUM_TOKEN", kToken}, {"ALLSUM_ENCRYPT", encrypts[rank]}});
      reducer.wait_for_metric("allsum_jobs", 1);
    }
    workers[1].wait_for_output("calls=");
    return reducer.metric("allsum_memory_reserved_bytes");
  };
  const double plain = reserved_with({"0", "0"});
  constexpr int kConnections = 4;
  CHECK(reserved_with({"0", "1"}) == plain + kConnections * (208 << 10));
  CHECK(reserved_with({"1", "0"}) == plain + kConnections * (208 << 10));
}

TEST_CASE("a job that needs more connections than a reducer can open is refused") {
  const Reducer reducer({"--threads", "1"}, {}, {"prlimit", "--nofile=128"});
  CHECK_THROWS_WITH(Communicator(options_for(reducer.address(), "wide", 0, 100)),
                    Has("needs 200 connections") && Has("limit on open files"));
}

TEST_CASE("out of descriptors, a reducer refuses without spinning, serves its jobs, and recovers") {
  Reducer reducer;
  Ranks ranks = running_job(reducer.address(), 2);
  const pid_t pid = reducer.process().pid();
  rlimit before{};
  REQUIRE(prlimit(pid, RLIMIT_NOFILE, nullptr, &before) == 0);
  rlimit tight{0, before.rlim_max};
  while (std::filesystem::is_symlink(cat("/proc/", pid, "/fd/", tight.rlim_cur))) ++tight.rlim_cur;
  REQUIRE(prlimit(pid, RLIMIT_NOFILE, &tight, nullptr) == 0);

  CHECK_THAT(refusal(reducer.address()), Has("out of file descriptors"));
  std::deque<RawConnection> crowd;
  for (int count = 0; count < 50; ++count) crowd.emplace_back(reducer.address());
  const uint64_t sleeps = control_thread_sleeps(reducer);
  wait_until("the reducer to sleep between callers",
             [&] { return control_thread_sleeps(reducer) > sleeps + 50; });
  check_allreduce(ranks);

  REQUIRE(prlimit(pid, RLIMIT_NOFILE, &before, nullptr) == 0);
  Ranks later = running_job(reducer.address(), 2);
}

TEST_CASE("a job's name stays text in logs, metrics and errors") {
  const std::string name = "a\"} 1\nforged_metric 7\r\x1b[2J{}%s%n\\\xff";
  Reducer reducer;
  const Ranks ranks(reducer.address(), 1, {}, name);
  reducer.process().wait_for_output(R"(job "a\"} 1\x0aforged_metric 7\x0d\x1b[2J{}%s%n\\\xff": rank 0)");
  CHECK_THAT(
      reducer.get("/metrics"),
      Has(R"(allsum_job_ranks{name="a\"} 1\\x0aforged_metric 7\\x0d\\x1b[2J{}%s%n\\\\xff",group="a\"} 1\\x0a)"));

  Options options = options_for(reducer.address(), name, 0, 2);
  options.join_timeout_seconds = 0.3;
  CHECK_THROWS_WITH(Communicator(options), Has(R"(1\x0aforged_metric)") && !Has("\n"));
}
