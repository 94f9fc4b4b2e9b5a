// Seeded properties of the chunk schedule and of views.
#include "proto/schedule.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "proto/messages.hpp"
#include "proto/view.hpp"
#include "tests/support/catch.hpp"

using namespace allsum::proto;

TEST_CASE("the chunks of a call cover each element once") {
  std::mt19937_64 random(1);
  for (int run = 0; run < 3000; ++run) {
    const size_t world = 1 + random() % 6;
    const size_t chunk_bytes = 8 * (1 + random() % 3000);
    const auto kind = static_cast<Kind>(random() % 5);
    const auto dtype = static_cast<Dtype>(random() % 12);
    const bool has_parts = kind == Kind::kReduceScatter || kind == Kind::kAllGather;
    Call call{.count = random() % (random() % 2 == 0 ? 3 : 9 * chunk_bytes), .kind = kind, .dtype = dtype};
    if (const auto wire = static_cast<Wire>(random() % 4); carries(wire, kind, dtype, call.op))
      call.wire = wire;
    const WireFormat format = call.format();
    const CallLayout layout(call, world, 1 + random() % 9, chunk_bytes);

    std::vector<uint64_t> covered(has_parts ? world : 1);
    bool sound = layout.chunks() >= 1;
    for (uint64_t index = 0; index < layout.chunks(); ++index) {
      const CallLayout::Extent extent = layout.extent(index);
      sound = sound && extent.offset == covered.at(extent.root) &&
              extent.offset % format.group_elements() == 0 &&
              format.bytes_for(extent.count) <= std::max(chunk_bytes, format.group_bytes()) &&
              (extent.count > 0 || call.count == 0);
      covered[extent.root] += extent.count;
    }
    CAPTURE(run);
    REQUIRE(sound);
    REQUIRE(covered == std::vector<uint64_t>(covered.size(), call.count));
  }
}

TEST_CASE("a count past 2^32 is cut without overflow") {
  const Call call{.count = (uint64_t{1} << 40) + 3, .dtype = Dtype::kFloat64};
  const CallLayout layout(call, 8, 7, 16 << 10);
  const CallLayout::Extent last = layout.extent(layout.chunks() - 1);
  CHECK(last.offset + last.count == call.count);
}

TEST_CASE("every reducer in use carries its share of a call, over all its lanes") {
  std::mt19937_64 random(2);
  for (int run = 0; run < 300; ++run) {
    std::vector<Schedule::Target> pool(1 + random() % 12);
    for (uint16_t slot = 0; Schedule::Target& reducer : pool) reducer = {slot++, 1 + random() % 3};

    // Chunks of 32 KiB make runs of two.
    const Schedule schedule(pool, 4, 32 << 10);
    std::map<LaneId, size_t> per_lane;
    const uint64_t first = random() >> 8;
    for (uint64_t chunk = first; chunk < first + 12 * schedule.width(); ++chunk)
      ++per_lane[schedule.lane_of(chunk)];
    REQUIRE(per_lane.size() == schedule.lanes());
    for (const auto& [lane, chunks] : per_lane) {
      REQUIRE(lane.index < pool.at(lane.reducer).lanes);
      REQUIRE(chunks == 12 / pool[lane.reducer].lanes);
    }
  }
}

TEST_CASE("a reducer with the weight 0 gets nothing, unless no other is in use") {
  const Schedule two({{0, 1, 0}, {1, 1, 9}}, 4, 8192);
  const Schedule one({{0, 1, 0}}, 4, 8192);
  for (uint64_t chunk = 0; chunk < 300; ++chunk)
    REQUIRE((two.lane_of(chunk).reducer == 1 && one.lane_of(chunk).reducer == 0));
}

TEST_CASE("shares follow the weights over any stretch of chunks") {
  std::mt19937_64 random(4);
  for (int run = 0; run < 100; ++run) {
    std::vector<Schedule::Target> pool(2 + random() % 9);
    for (uint16_t slot = 0; auto& reducer : pool)
      reducer = {slot++, 1 + random() % 3, static_cast<uint8_t>(1 + random() % kFullWeight)};
    pool[random() % pool.size()].weight = kFullWeight;
    double total = 0;
    for (const auto& reducer : pool) total += reducer.weight;

    const Schedule schedule(pool, 4, 8192);
    const uint64_t first = random() >> 8;
    const uint64_t length = 1 + random() % 2000;
    std::vector<double> got(pool.size());
    for (uint64_t chunk = first; chunk < first + length; ++chunk) ++got.at(schedule.lane_of(chunk).reducer);
    for (size_t i = 0; i < pool.size(); ++i)
      REQUIRE(got[i] == Approx(static_cast<double>(length) * pool[i].weight / total).margin(3));
  }
}

TEST_CASE("colocated and spare reducers fill all links alike") {
  const size_t workers = GENERATE(2, 3, 8, 32);
  const uint16_t capacity = GENERATE(as<uint16_t>{}, kLinkCapacity, kLinkCapacity / 4, 2 * kLinkCapacity);
  const double link = static_cast<double>(capacity) / kLinkCapacity;  // a spare reducer's
  for (size_t spares = 0; spares <= workers; ++spares) {
    std::vector<Schedule::Target> pool(workers, {.lanes = 1, .colocated = true});
    pool.resize(workers + spares, {.lanes = 1});
    for (uint16_t slot = 0; auto& reducer : pool) reducer.slot = slot++;
    const Schedule schedule(pool, workers, 8192, capacity);
    constexpr uint64_t kChunks = 50'000;
    std::vector<double> share(pool.size());
    for (uint64_t chunk = 0; chunk < kChunks; ++chunk)
      share[schedule.lane_of(chunk).reducer] += 1.0 / kChunks;

    const auto n = static_cast<double>(workers);
    const auto k = std::min(n, link * static_cast<double>(spares));
    double fullest = 0;
    for (size_t i = 0; i < pool.size(); ++i)
      fullest = std::max(fullest, i < workers ? 1 + (n - 2) * share[i] : n * share[i] / link);
    CAPTURE(workers, spares, capacity);
    if (k == n) CHECK(share[0] == 0);
    CHECK(fullest == Approx(2 * n * (n - 1) / (n * n + k * n - 2 * k)).epsilon(0.02));
  }
}

TEST_CASE("a call that is a little over a whole round is still spread evenly") {
  const Call call{.count = 9 * 16384};
  const CallLayout layout(call, 8, 8, 16384);
  CHECK(layout.chunks() == 16);
  CHECK(layout.extent(0).count == layout.extent(15).count);
}

TEST_CASE("calls are cut and dealt as recorded, since all ranks must do it alike") {
  std::mt19937_64 random(5);
  uint64_t digest = 0;
  for (int run = 0; run < 200; ++run) {
    const size_t world_size = 1 + random() % 20;
    std::vector<Schedule::Target> pool(1 + random() % 20);
    for (uint16_t slot = 0; Schedule::Target& reducer : pool)
      reducer = {slot++, 1 + random() % 4, static_cast<uint8_t>(1 + random() % kFullWeight),
                 random() % 3 == 0};
    const Schedule schedule(pool, world_size, 16384, static_cast<uint16_t>(1 + random() % 200));
    const Call call{.count = random() % 300'000, .kind = Kind(random() % 5), .dtype = Dtype(random() % 12)};
    const CallLayout layout(call, world_size, pool.size(), 16384);
    for (uint64_t chunk = 0; chunk < layout.chunks(); ++chunk) {
      const auto [root, offset, count] = layout.extent(chunk);
      const auto [reducer, index] = schedule.lane_of(chunk);
      digest = mix(mix(mix(mix(mix(digest, root), offset), count), reducer), index);
    }
  }
  CHECK(digest == 0x0d9819811f2ed274);
}

TEST_CASE("ranks deal to the same reducers whatever slots they have them in") {
  const Schedule ours({{0, 1, 100}, {1, 2, 100}, {2, 1, 7}}, 4, 8192);
  const Schedule theirs({{9, 1, 100}, {8, 2, 100}, {7, 1, 7}}, 4, 8192);
  for (uint64_t chunk = 0; chunk < 500; ++chunk) {
    const LaneId lane = ours.lane_of(chunk);
    REQUIRE((theirs.lane_of(chunk) == LaneId{static_cast<uint16_t>(9 - lane.reducer), lane.index}));
  }
}

TEST_CASE("views converge whatever the order of the changes") {
  std::mt19937_64 random(3);
  for (int run = 0; run < 300; ++run) {
    std::vector<View> news{View::of(std::array<ReducerId, 3>{4, 0, 2})};
    for (int step = 0; step < 12; ++step) {
      const View& known = news[random() % news.size()];
      // Some of these reducers are new to the view.
      const View next = step % 5 == 4   ? known.compacted()
                        : step % 3 == 0 ? known.toggled(random() % 6)
                        : step % 3 == 1 ? known.retried(random() % 6)
                                        : known.merged({{}, uint16_t(1 + random() % 9), known.window + 1});
      REQUIRE(next.epoch() > known.epoch());
      news.push_back(next);
    }
    const auto heard = [&] {
      return std::accumulate(news.begin(), news.end(), View(), std::mem_fn(&View::merged));
    };
    const View first = heard();
    std::ranges::shuffle(news, random);
    REQUIRE((heard() == first));
    REQUIRE(std::ranges::all_of(news, [&](const View& view) { return first.merged(view) == first; }));
  }
}
