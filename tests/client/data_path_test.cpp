// Rank 0's CallQueue and lanes, against a model of links in place of a clock and a network.
#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

#include "client/lib/core/lane.hpp"
#include "client/lib/core/sizing.hpp"
#include "client/lib/core/weight_tuner.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::client;
using namespace std::chrono_literals;

namespace {

// Each reducer has one lane, and answers with zeros. Rates are in bytes a second.
class LinkModel {
 public:
  LinkModel(double link, std::vector<double> reducers, Duration round_trip,
            size_t window_bytes = kFirstWindowBytes)
      : link_(link), rates_(std::move(reducers)), round_trip_(round_trip), free_at_(rates_.size()) {
    call_queue.halt({.resize = {1, 0, static_cast<uint32_t>(settings.chunk_bytes),
                                static_cast<uint16_t>(rates_.size())}});
    std::vector<proto::Schedule::Target> pool;
    for (size_t slot = 0; slot < rates_.size(); ++slot) {
      lanes_.emplace_back(settings, call_queue, counters, slot);
      pool.push_back({.slot = static_cast<uint16_t>(slot)});
    }
    tuner_.on_pool_changed(pool.size());
    call_queue.resume(0, {pool, 4, window_bytes / settings.chunk_bytes, round_trip, pool.size()});
  }

  // Gives the time that it took.
  Duration call(size_t bytes) {
    buffer_.resize(bytes);
    const Time start = now;
    const uint64_t number = call_queue.post({.count = bytes}, buffer_.data(), buffer_.data());
    for (send({}); call_queue.test(number) != proto::Status::kOk;) {
      if (const auto sample = call_queue.take_sample()) tuner_.on_sample(last_sample = *sample, now);
      if (tunes) call_queue.set_balance({tuner_.weights()});
      send(receive());
    }
    return now - start;
  }

  // The reducer's next answers come that much later.
  void hold_up(size_t reducer, Duration time) { free_at_[reducer] = now + time; }

 private:
  struct Arrival {
    size_t reducer;
    proto::ChunkHeader header;
  };

  void send(const std::vector<Answer>& answers) {
    std::vector<ChunkTask> tasks;
    call_queue.exchange(0, answers, tasks, now);
    for (const ChunkTask& task : tasks) lanes_[task.lane.reducer].add(task);
    for (const ChunkTask& task : tasks) borrowed += task.may_borrow ? task.header.bytes : 0;
    for (WorkerLane& lane : lanes_) {
      while (lane.has_outgoing()) {
        size_t bytes = 0;
        for (const iovec& part : lane.outgoing(now)) {
          if (part.iov_len == proto::kHeaderBytes)
            answer(lane.reducer(), *static_cast<proto::ChunkHeader*>(part.iov_base));
          bytes += part.iov_len;
        }
        lane.sent(bytes);
      }
    }
    most_in_flight = std::max(most_in_flight, arrivals_.size() * settings.chunk_bytes);
  }

  void answer(size_t reducer, proto::ChunkHeader header) {
    const auto time_at = [&](double rate) {
      return Duration(static_cast<int64_t>(header.bytes / rate * 1e9));
    };
    link_free_at_ = std::max(link_free_at_, now) + time_at(link_);
    free_at_[reducer] = std::max(free_at_[reducer], link_free_at_) + time_at(rates_[reducer]);
    if (is_chunk(header)) header.form = proto::Form::kResult;
    seal(header, nullptr);
    arrivals_.emplace(free_at_[reducer] + round_trip_, Arrival{reducer, header});
  }

  std::vector<Answer> receive() {
    REQUIRE(!arrivals_.empty());
    const auto arrival = arrivals_.extract(arrivals_.begin());
    now = arrival.key();
    WorkerLane& lane = lanes_[arrival.mapped().reducer];
    std::memcpy(lane.room().data(), &arrival.mapped().header, proto::kHeaderBytes);
    std::vector<Answer> answers;
    REQUIRE(!lane.received(proto::kHeaderBytes, answers));
    return answers;
  }

  double link_;
  std::vector<double> rates_;

 public:
  CoreSettings settings{.world_size = 4, .reducers = {"r0", "r1", "r2", "r3", "r4"}, .chunk_bytes = 16 << 10};
  CommCounters counters;
  CallQueue call_queue{settings, {[](size_t) {}, [] {}}};
  Time now{};
  bool tunes = true;
  std::string log;
  RateSample last_sample;
  size_t most_in_flight = 0;
  size_t borrowed = 0;

 private:
  Duration round_trip_;
  WeightTuner tuner_{[this](size_t slot) { return settings.reducers[slot]; },
                     [this](LogLevel, const std::string& line) { log += line + "\n"; }};
  std::deque<WorkerLane> lanes_;
  std::vector<std::byte> buffer_;
  Time link_free_at_{};
  std::vector<Time> free_at_;
  std::multimap<Time, Arrival> arrivals_;
};

double share_of_link(size_t bytes, double link, Duration time) {
  return static_cast<double>(bytes) / link / Seconds(time).count();
}

}  // namespace

TEST_CASE("lanes fill the link and queue little more") {
  const double link = GENERATE(1e7, 1e8);
  const Duration round_trip = GENERATE(as<Duration>(), 100us, 50ms);
  constexpr size_t kCall = 32 << 20;
  LinkModel model(link, std::vector(5, link), round_trip, 2 * kCall);
  model.call(kCall);
  CHECK(share_of_link(kCall, link, model.call(kCall) - round_trip) > 0.95);
  CHECK(static_cast<double>(model.most_in_flight) < link * (2.2 * Seconds(round_trip).count() + 0.05));
}

TEST_CASE("the chunks, the lanes and the window follow the link") {
  const auto sizes_for = [](double link, Duration round_trip, size_t bytes) {
    LinkModel model(link, std::vector(5, link), round_trip);
    model.call(bytes);
    CoreSettings limits = model.settings;
    limits.chunk_bytes = 32 << 10;
    limits.most_lanes = 16;
    limits.most_window = 1 << 20;
    return size_for_rate(limits, model.last_sample, model.call_queue.needed_window_bytes(), 4096);
  };
  const uint32_t first_window = kFirstWindowBytes / (16 << 10);
  CHECK(sizes_for(4e6, 100us, 8 << 20) == Sizes{4096, 1, first_window});
  CHECK(sizes_for(1e8, 100us, 64 << 20) == Sizes{32768, 1, first_window});
  const Sizes far = sizes_for(1e9, 50ms, 256 << 20);
  CHECK(far.window > first_window);
  CHECK(far.lanes > 1);
}

TEST_CASE("the other lanes go on while one waits for a lost packet") {
  constexpr double kLink = 1e7;
  constexpr size_t kCall = 8 << 20;
  LinkModel model(kLink, std::vector(5, kLink), 100us);
  model.tunes = false;
  const Duration clean = std::min(model.call(kCall), model.call(kCall));
  model.hold_up(1, 200ms);
  CHECK(model.call(kCall) < clean + 20ms);
}

TEST_CASE("lanes to crowded reducers have one chunk in flight, until one has waited for a lost packet") {
  LinkModel model(1e7, std::vector(5, 1e6), 100us);
  model.tunes = false;
  model.settings.world_size = 20;
  model.call(4 << 20);
  model.call_queue.set_balance({proto::Weights(5, 64)});  // the pacer reads the path again
  model.call(16 << 20);
  CHECK(model.call_queue.allowance().in_flight == model.settings.chunk_bytes);
  model.hold_up(1, 400ms);
  model.call(4 << 20);
  CHECK(model.call_queue.allowance().in_flight >= 3 * model.settings.chunk_bytes);
}

TEST_CASE("only a call's last window is copied for a replay") {
  LinkModel model(1e9, std::vector(5, 1e9), 100us, 1 << 20);
  model.call(1 << 20);
  CHECK(model.borrowed == 0);
  model.call(5 << 20);
  CHECK(model.borrowed == 4 << 20);
}

TEST_CASE("a slow reducer is found by small calls, and by those that are all in flight at once") {
  const auto [link, slow, bytes] =
      GENERATE(table<double, double, size_t>({{6e6, 3e4, 64 << 10}, {1e9, 2e7, 4 << 20}}));
  LinkModel model(link, {link / 4, link / 4, slow, link / 4, link / 4}, 100us);
  LinkModel without(link, {link / 4, link / 4, link / 4, link / 4, link / 4}, 100us);
  without.tunes = false;
  without.call_queue.set_balance({{1, 1, 0, 1, 1}});
  while (model.log.empty() && model.now < 15s) model.call(bytes);
  CHECK_THAT(model.log, Catch::Matchers::StartsWith("reducer r2 is slow"));
  const auto time_of_calls = [size = bytes](LinkModel& each) {
    for (int call = 0; call < 10; ++call) each.call(size);
    return each.call(size) + each.call(size) + each.call(size) + each.call(size);
  };
  CHECK(time_of_calls(model) < 1.2 * time_of_calls(without));
}

TEST_CASE("calls that are held for a new view go once that is called off") {
  const CoreSettings settings{.reducers = {"r0"}};
  int wakes = 0;
  CallQueue call_queue(settings, {[](size_t) {}, [&] { ++wakes; }});
  call_queue.resume(0, {{{.lanes = 1}}, 1, 4});
  const auto post = [&] { call_queue.post({.kind = proto::Kind::kBarrier}, nullptr, nullptr); };
  post();
  call_queue.hold_later_calls(true);
  CHECK_FALSE(call_queue.progress().has_backlog);
  post();
  CHECK((wakes == 1 && call_queue.progress().next_to_send == 1 && call_queue.progress().has_backlog));
  call_queue.hold_later_calls(false);
  CHECK(call_queue.progress().next_to_send == 2);
}
