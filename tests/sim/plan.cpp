#include "tests/sim/plan.hpp"

#include "common/base/text.hpp"
#include "tests/sim/buffers.hpp"

namespace allsum::sim {
namespace {

using proto::Dtype;
using proto::Kind;
using proto::Status;

// The default, for which the documented times hold.
constexpr Duration kSilence = 5s;

// Draws a job, and then one of the stories that can befall it.
class Author {
 public:
  explicit Author(uint64_t seed) : random_(~seed) { plan_.seed = seed; }

  Plan write() {
    struct Story {
      std::string_view name;
      void (Author::*tell)();
      size_t weight;
    };
    static constexpr std::array kStories = {
        Story{"one fault", &Author::one_fault, 4},
        Story{"one reducer stays sound", &Author::one_reducer_stays_sound, 12},
        Story{"every fault passes", &Author::every_fault_passes, 8},
        Story{"one rank leads", &Author::one_rank_leads, 4},
        Story{"slow reducer", &Author::slow_reducer, 1},
        Story{"crossed partitions", &Author::crossed_partitions, 1},
        Story{"flipped bits", &Author::flipped_bits, 4},
        Story{"stopped ranks", &Author::stopped_ranks, 2},
        Story{"outage", &Author::outage, 2},
        Story{"reclaimed reducers", &Author::reclaimed_reducers, 1},
        Story{"refusing reducers", &Author::refusing_reducers, 1},
        Story{"ranks trickle in", &Author::ranks_trickle_in, 1},
        Story{"rank that stays stopped", &Author::rank_that_stays_stopped, 1},
        Story{"rank whose data is dropped", &Author::rank_whose_data_is_dropped, 1},
        Story{"killed rank", &Author::killed_rank, 2},
        Story{"silent host", &Author::silent_host, 1},
        Story{"aborted rank", &Author::aborted_rank, 2},
        Story{"missing call", &Author::missing_call, 1},
        Story{"different call", &Author::different_call, 2},
        Story{"different settings", &Author::different_settings, 1},
    };
    const Story* story = nullptr;
    size_t weights = 0;
    for (const Story& each : kStories) {
      weights += each.weight;
      if (random_.below(weights) < each.weight) story = &each;
    }
    plan_.story = story->name;
    (this->*story->tell)();
    return std::move(plan_);
  }

  Plan write_small(size_t pool_size) {
    plan_.story = "small job";
    settings_ = {.world_size = 2, .chunk_bytes = 16, .window = 3, .lanes = 1};
    cast(pool_size, {{{0, 10, 0, Kind::kAllReduce, Dtype::kFloat32, Dtype::kFloat32}, 0, true},
                     {{0, 3, 0, Kind::kReduceScatter, Dtype::kInt32, Dtype::kInt32}, 20, true},
                     {{0, 9, 1, Kind::kBroadcast, Dtype::kFloat16, Dtype::kFloat16}, 40, true}});
    plan_.expected.within = 1s;
    return std::move(plan_);
  }

 private:
  // ---- The job ----

  void draw_job(size_t least_ranks, size_t least_reducers, Duration silence = {}) {
    settings_.world_size = random_.one_in(10) ? random_.between(least_ranks, 5) : random_.between(2, 3);
    settings_.chunk_bytes = random_.pick({8, 16, 40, 64, 104, 256, 256, 2048});
    settings_.window = random_.pick({1, 2, 2, 3, 4, 5, 7, 16});
    settings_.lanes = random_.pick({1, 1, 2, 3});
    settings_.silence = silence > 0s ? silence : random_.pick<Duration>({1s, 1s, 2s, kSilence});
    // The default is slow to simulate.
    settings_.host_silence = random_.one_in(8) ? 60s : 4 * settings_.silence;
    settings_.balances = random_.one_in(2);
    plan_.colocated = random_.one_in(4) ? random_.between(1, settings_.world_size) : 0;
    plan_.drifts = random_.one_in(5);

    const bool is_long = random_.one_in(2000);
    std::vector<Step> steps(is_long ? 2000 : random_.between(1, 6));
    for (Step& step : steps) step = draw_step(is_long ? 4 : settings_.chunk_bytes * random_.pick({1, 4, 10}));
    cast(std::max<size_t>(least_reducers, random_.pick({1, 2, 2, 2, 3, 3, 4})), steps);
  }

  Step draw_step(size_t most_bytes) {
    proto::Call call{.kind = random_.one_in(2) ? Kind::kAllReduce : static_cast<Kind>(random_.below(6))};
    call.dtype =
        random_.one_in(4) ? Dtype::kFloat32 : static_cast<Dtype>(random_.below(proto::kDtypeNames.size()));
    if (plan_.drifts) call.dtype = Dtype::kUint32;
    call.wire = call.dtype;
    if (reduces(call.kind)) call.op = static_cast<proto::Op>(random_.below(proto::kOpNames.size()));
    if (reduces(call.kind) && call.dtype == Dtype::kFloat32 &&
        (call.op == proto::Op::kSum || call.op == proto::Op::kAvg)) {
      call.wire = random_.pick({Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16});
    }
    if (call.kind == Kind::kBroadcast || call.kind == Kind::kReduce)
      call.root = random_.below(settings_.world_size);
    // With room for different_call() to make it longer, or give it a part for each rank.
    const size_t most = kTableElements / settings_.world_size - 1;
    if (call.kind != Kind::kBarrier)
      call.count = random_.between(0, std::min(most, most_bytes / size_of(call.wire)));
    return {call, random_.between(0, (most - call.count) * settings_.world_size), !random_.one_in(3)};
  }

  void cast(size_t pool_size, const std::vector<Step>& steps) {
    settings_.job = "job";
    for (size_t reducer = 0; reducer < pool_size; ++reducer) {
      settings_.reducers.push_back(cat("r", reducer));
      // Now and then so little that the buffers shrink to one frame.
      const uint64_t memory = random_.one_in(4) ? settings_.world_size * 150'000 : 1 << 30;
      plan_.limits.push_back(
          {.memory = memory, .connections = 1000, .jobs = 8, .lanes = random_.between(1, 3)});
    }
    for (uint16_t rank = 0; rank < settings_.world_size; ++rank) {
      Role& role =
          plan_.roles.emplace_back(Role{settings_, steps, random_.between(1, 3), random_.up_to(2ms)});
      role.settings.rank = rank;
      role.settings.rank_incarnation = random_.next() | 1;
      role.settings.io_threads = random_.pick({1, 1, 2, 3});
      role.settings.skips_zeros = !random_.one_in(4);
      role.lends = random_.one_in(2);
    }
    for (const Step& step : steps) {
      const size_t bytes = step.call.count * size_of(step.call.wire);
      traffic_ +=
          settings_.world_size * (2 * bytes + 2 * proto::kHeaderBytes * (1 + bytes / settings_.chunk_bytes));
    }
    culprit_ = random_.below(settings_.world_size);
  }

  // They leave time for reducers to come back while the job runs.
  void add_naps() {
    for (size_t naps = random_.below(3); naps > 0; --naps) {
      std::vector<Step>& steps = plan_.roles[some_worker()].steps;
      steps[random_.below(steps.size())].nap =
          random_.up_to(random_.one_in(20) ? 4 * settings_.silence : 200ms);
    }
  }

  void set_timeouts(Duration timeout) {
    for (Role& role : plan_.roles) role.settings.timeout = role.settings.join_timeout = timeout;
  }

  // ---- Faults ----

  size_t some_worker() { return random_.below(settings_.world_size); }
  size_t some_reducer() { return random_.below(plan_.pool_size()); }
  Duration some_time() { return random_.up_to(random_.one_in(3) ? 2 * settings_.silence : 100ms); }
  Fuse amid_chunks(size_t fraction = 1) { return {random_.below(traffic_ / fraction + 1)}; }

  Fault& add_fault(Fault::Kind kind, size_t reducer, Duration length) {
    Fault fault{.kind = kind, .reducer = reducer, .length = length};
    if (kind == Fault::kPartition) {
      fault.worker = random_.one_in(3) ? kAny : some_worker();
      fault.direction = random_.pick<size_t>({kAny, kToReducer, kToWorker});
      fault.layer = random_.pick({kControl, kControl, kLaneHandshake, kChunks});
    }
    const size_t when = random_.below(10);
    if (when < 5) {
      fault.fuse = amid_chunks(plan_.faults.size() + 1);
    } else {
      // While joining if it is the first, otherwise amid the messages or the replay of a recovery.
      fault.moment = when == 9 ? Moment::kClose : plan_.faults.empty() ? Moment::kAtOnce : Moment::kRecovery;
      fault.fuse = {random_.below(settings_.world_size * plan_.pool_size() * (when == 9 ? 40 : 200)),
                    when == 8};
    }
    return plan_.faults.emplace_back(fault);
  }

  Fault::Kind some_kind() {
    return random_.pick({Fault::kKill, Fault::kKill, Fault::kDrain, Fault::kFreeze, Fault::kReset,
                         Fault::kReset, Fault::kPartition, Fault::kPartition, Fault::kReshare,
                         Fault::kReshare, Fault::kFlip});
  }

  void add_faults_sparing_one_reducer(size_t count) {
    const size_t sound = some_reducer();
    for (; count > 0; --count) {
      const size_t other = (sound + random_.between(1, plan_.pool_size() - 1)) % plan_.pool_size();
      add_fault(some_kind(), other, random_.one_in(3) ? kNever : some_time());
    }
  }

  void expect_culprit(Status status) {
    plan_.expected.status = status;
    plan_.expected.words.push_back(cat("rank ", culprit_));
  }

  // ---- Stories that a job must survive ----

  void one_fault() {
    draw_job(1, 2, kSilence);
    Fault& fault = add_fault(some_kind(), some_reducer(), kNever);
    const bool is_silent = fault.kind == Fault::kFreeze || fault.kind == Fault::kPartition;
    // Before the first chunk, a job may wait a moment for a reducer that could be starting.
    fault.fuse->chunks = fault.moment == Moment::kAtOnce;
    plan_.expected.longest_pause = is_silent ? 7s : 1s;
  }

  void one_reducer_stays_sound() {
    draw_job(1, 2);
    add_naps();
    add_faults_sparing_one_reducer(random_.between(0, 6));
  }

  void every_fault_passes() {
    draw_job(1, 1);
    add_naps();
    const size_t count = random_.between(1, 6);
    for (Role& role : plan_.roles) role.settings.host_silence = 60s;
    for (size_t index = 0; index < count; ++index) {
      Fault& fault =
          add_fault(random_.one_in(8) ? Fault::kFreezeWorker : some_kind(), some_reducer(), some_time());
      if (fault.kind == Fault::kFreezeWorker) fault.worker = some_worker();
    }
    // A rank whose connection is reset, and that is not back within a second, is taken for dead.
    if (std::ranges::find(plan_.faults, Fault::kReset, &Fault::kind) == plan_.faults.end()) return;
    for (Fault& fault : plan_.faults) {
      if (fault.kind == Fault::kFreezeWorker || (fault.kind == Fault::kPartition && fault.layer == kControl))
        fault.length = random_.up_to(400ms / count);
    }
  }

  // One rank's sums are held up until the others are as far ahead as they can get, and then a reducer dies.
  void one_rank_leads() {
    draw_job(2, 1);
    plan_.faults = {
        {Fault::kPartition, kAny, culprit_, kToWorker, kChunks, 200ms, Moment::kAtOnce, amid_chunks()},
        {.kind = Fault::kKill, .reducer = some_reducer(), .length = random_.up_to(400ms), .delay = 150ms}};
  }

  // Long enough for rank 0 to measure the pool and change the shares of its own accord.
  void slow_reducer() {
    settings_ = {.world_size = static_cast<uint16_t>(random_.between(2, 3)),
                 .chunk_bytes = 16,
                 .window = 16,
                 .lanes = 1};
    std::vector<Step> steps(20);
    for (Step& step : steps) step = draw_step(80 * settings_.chunk_bytes);
    cast(random_.between(2, 3), steps);
    plan_.slow_reducer = some_reducer();
    add_faults_sparing_one_reducer(random_.below(3));
  }

  // Two ranks each lose a different one of two reducers. If it lasts, each is as good as dead to the other.
  void crossed_partitions() {
    draw_job(2, 2, kSilence);
    plan_.limits.resize(2);
    for (Role& role : plan_.roles) role.settings.reducers.resize(2);
    const Duration length = random_.one_in(3) ? kNever : random_.up_to(settings_.host_silence);
    plan_.faults = {
        {.kind = Fault::kPartition, .reducer = 0, .worker = 0, .length = length, .fuse = amid_chunks(2)},
        {.kind = Fault::kPartition, .reducer = 1, .worker = 1, .length = length}};
    if (length != kNever) return;
    plan_.expected = {.status = Status::kPeerLost,
                      .words = {"lost rank", "cut off from the pool"},
                      .within = settings_.host_silence + 11s};
  }

  void flipped_bits() {
    draw_job(1, 1, kSilence);
    for (size_t count = random_.between(1, 2); count > 0; --count) add_fault(Fault::kFlip, kAny, kNever);
    plan_.expected = {.longest_pause = 1s, .blames_no_reducer = true, .outlasts_closing = true};
  }

  // For longer than a host may be silent, in a call, between calls or while another rank closes.
  void stopped_ranks() {
    draw_job(2, 1);
    add_naps();
    for (size_t count = random_.between(1, 2); count > 0; --count)
      add_fault(Fault::kFreezeWorker, kAny, random_.up_to(2 * settings_.host_silence)).worker = some_worker();
    plan_.expected.outlasts_closing = true;
    if (plan_.pool_size() > 1 && random_.one_in(2)) add_fault(Fault::kKill, some_reducer(), kNever);
  }

  // Hosts lose their links at one moment, and each gets its own back at another.
  void outage() {
    draw_job(2, 1);
    add_naps();
    const auto cut = [this](size_t reducer, size_t worker) {
      const Duration length = random_.up_to(settings_.host_silence * 9 / 10);
      plan_.faults.push_back(
          {.kind = Fault::kPartition, .reducer = reducer, .worker = worker, .length = length});
    };
    for (size_t worker = 0; worker < plan_.roles.size(); ++worker) {
      if (worker == culprit_ || random_.one_in(2)) cut(kAny, worker);
    }
    for (size_t reducer = 0; reducer < plan_.pool_size(); ++reducer) {
      if (random_.one_in(3)) cut(reducer, kAny);
    }
    plan_.faults[0].fuse = amid_chunks();
    plan_.expected.outlasts_closing = true;
  }

  // All but one are killed in quick succession, while the same chunks wait for a late rank.
  void reclaimed_reducers() {
    draw_job(2, 5);
    plan_.roles[culprit_].steps[0].nap = 2s;
    for (size_t reducer = 1; reducer < plan_.pool_size(); ++reducer)
      plan_.faults.push_back(
          {.kind = Fault::kKill, .reducer = reducer, .delay = 100ms + random_.up_to(200ms)});
  }

  void refusing_reducers() {
    draw_job(1, 2, kSilence);
    const size_t willing = random_.one_in(4) ? kAny : some_reducer();
    for (size_t reducer = 0; reducer < plan_.pool_size(); ++reducer) {
      if (reducer != willing && (willing == kAny || !random_.one_in(3))) plan_.limits[reducer].jobs = 0;
    }
    set_timeouts(1s);
    if (willing == kAny) plan_.expected = {.status = Status::kRefused, .words = {"r0", "r1", "--max-jobs"}};
  }

  // Each comes within the timeout of the one before, and the last well after that of the first.
  void ranks_trickle_in() {
    draw_job(3, 1, 1s);
    set_timeouts(2s);
    for (size_t rank = 0; rank < plan_.roles.size(); ++rank) plan_.roles[rank].starts_at = rank * 1500ms;
    plan_.expected.blames_no_reducer = true;
  }

  // ---- Stories that must end in an error ----

  void rank_that_stays_stopped() {
    draw_job(2, 1, 1s);
    const Duration timeout = settings_.host_silence + 3s;
    set_timeouts(timeout);
    plan_.roles[culprit_].is_judged = false;
    plan_.faults = {{.kind = Fault::kFreezeWorker, .worker = culprit_, .fuse = amid_chunks()}};
    plan_.expected = {
        .words = {"stopped"}, .within = timeout + 4s, .not_before = timeout - 1s, .blames_no_reducer = true};
    expect_culprit(Status::kTimedOut);
  }

  // Its heartbeats pass and its chunks do not, as with a wrong MTU.
  void rank_whose_data_is_dropped() {
    draw_job(2, 1, 1s);
    set_timeouts(10s);
    // One more call, so that no rank is finished and closes.
    for (Role& role : plan_.roles) role.steps.push_back({{.kind = Kind::kBarrier}, 0, false, 100ms});
    for (Role& role : plan_.roles) role.calls_in_flight = 1;
    plan_.faults = {{.kind = Fault::kPartition,
                     .worker = culprit_,
                     .direction = random_.pick<size_t>({kAny, kToReducer, kToWorker}),
                     .layer = kChunks,
                     .fuse = Fuse{}}};
    plan_.expected.words = {"MTU"};
    expect_culprit(Status::kTimedOut);
  }

  void strike_culprit(Fault::Kind kind) {
    draw_job(2, 1, kSilence);
    add_naps();
    set_timeouts(settings_.host_silence + 30s);
    plan_.roles[culprit_].is_judged = false;
    plan_.faults = {
        {.kind = kind, .worker = culprit_, .fuse = amid_chunks(), .delay = random_.one_in(4) ? 100ms : 0s}};
    expect_culprit(Status::kPeerLost);
    if (plan_.pool_size() > 1 && random_.one_in(4)) return add_faults_sparing_one_reducer(1);
    if (kind == Fault::kPartition) {
      plan_.expected.not_before = settings_.host_silence;
      plan_.expected.within = settings_.host_silence + 5s;
    } else {
      plan_.expected.within = 2s;
      plan_.expected.returns = kind == Fault::kAbort ? Returns::kAsOnCulprit : Returns::kAlike;
    }
  }

  void killed_rank() {
    strike_culprit(Fault::kKillWorker);
    if (plan_.faults.size() == 1 && plan_.seed % 8 == 0) {
      for (Role& role : plan_.roles) role.settings.silence = 6 * kSilence;  // which must not slow the news
    }
    if (!random_.one_in(3)) return;
    // Its successor must not be taken for it.
    Role successor = plan_.roles[culprit_];
    successor.settings.rank_incarnation += 2;
    successor.settings.join_timeout = 2s;
    successor.starts_at = 500ms + random_.up_to(1s);
    plan_.roles.push_back(successor);
    for (server::Limits& limits : plan_.limits) limits.memory = 1 << 30;
  }

  void silent_host() {
    strike_culprit(Fault::kPartition);
    plan_.faults[0].direction = random_.pick<size_t>({kAny, kToReducer});
  }

  void aborted_rank() {
    strike_culprit(Fault::kAbort);
    plan_.roles[culprit_].aborts = true;
    if (random_.one_in(2)) return;
    plan_.faults.clear();
    plan_.roles[culprit_].steps.resize(random_.between(1, plan_.roles[0].steps.size()));
  }

  // One rank closes early, or is too slow.
  void missing_call() {
    draw_job(2, 1, 1s);
    Role& role = plan_.roles[culprit_];
    const size_t place = random_.below(role.steps.size());
    plan_.expected = {.most_calls = place, .returns = Returns::kAlike};
    if (random_.one_in(2)) {
      role.steps.resize(place);
      return expect_culprit(Status::kPeerLost);
    }
    role.steps[place].nap = 10s;
    set_timeouts(2s);
    expect_culprit(Status::kTimedOut);
    plan_.expected.words.push_back(cat("call ", place + 1, ","));
  }

  void different_call() {
    draw_job(2, 1);
    std::vector<Step>& steps = plan_.roles[culprit_].steps;
    const size_t place = random_.below(steps.size());
    const proto::Call usual = steps[place].call;
    if (usual.kind != Kind::kBarrier && random_.one_in(2)) ++steps[place].call.count;
    while (describe(steps[place].call) == describe(usual))
      steps[place] = draw_step(2 * settings_.chunk_bytes);
    plan_.expected = {.words = {cat("call ", place + 1, ":"), describe(usual), describe(steps[place].call)},
                      .most_calls = place};
    expect_culprit(Status::kMismatch);
    if (plan_.pool_size() > 1 && random_.one_in(3)) return add_faults_sparing_one_reducer(1);
    plan_.expected.returns = Returns::kAlike;
  }

  void different_settings() {
    draw_job(2, 1, kSilence);
    client::CoreSettings& settings = plan_.roles[culprit_].settings;
    plan_.expected.most_calls = 0;
    expect_culprit(Status::kMismatch);
    const size_t what = random_.below(4);
    plan_.expected.words.emplace_back(
        std::array{"world size", "ALLSUM_WINDOW", "ALLSUM_SERVERS", "claim"}[what]);
    if (what == 0) ++settings.world_size;
    if (what == 1) ++settings.window;
    if (what == 2) settings.reducers[0] = "another";
    if (what == 3) plan_.roles[(culprit_ + 1) % plan_.roles.size()].settings.rank = culprit_;
  }

  Random random_;
  Plan plan_;
  client::CoreSettings settings_;
  size_t traffic_ = 0;  // about how many bytes the lanes will carry
  size_t culprit_ = 0;
};

}  // namespace

Plan random_plan(uint64_t seed) { return Author(seed).write(); }

Plan small_plan(size_t pool_size) { return Author(pool_size).write_small(pool_size); }

}  // namespace allsum::sim
