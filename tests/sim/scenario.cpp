#include "tests/sim/scenario.hpp"

#include "tests/sim/scenario_builder.hpp"

namespace allsum::sim {
namespace {

// Each method below is a family of scenarios: a job, its faults and what must come of them.
class ScenarioGenerator : ScenarioBuilder {
 public:
  using ScenarioBuilder::ScenarioBuilder;

  Scenario random() {
    struct Family {
      std::string_view name;
      void (ScenarioGenerator::*build)();
      size_t weight;
    };
    static constexpr std::array kFamilies = {
        Family{"one fault", &ScenarioGenerator::one_fault, 4},
        Family{"one reducer stays sound", &ScenarioGenerator::one_reducer_stays_sound, 12},
        Family{"every fault passes", &ScenarioGenerator::every_fault_passes, 8},
        Family{"one rank leads", &ScenarioGenerator::one_rank_leads, 4},
        Family{"lossy links", &ScenarioGenerator::lossy_links, 2},
        Family{"changing plans", &ScenarioGenerator::changing_plans, 2},
        Family{"slow reducer", &ScenarioGenerator::slow_reducer, 1},
        Family{"crossed partitions", &ScenarioGenerator::crossed_partitions, 1},
        Family{"flipped bits", &ScenarioGenerator::flipped_bits, 4},
        Family{"stopped ranks", &ScenarioGenerator::stopped_ranks, 2},
        Family{"outage", &ScenarioGenerator::outage, 2},
        Family{"reclaimed reducers", &ScenarioGenerator::reclaimed_reducers, 1},
        Family{"reducers come and go", &ScenarioGenerator::reducers_come_and_go, 5},
        Family{"own reducers take over", &ScenarioGenerator::own_reducers_take_over, 4},
        Family{"hosts cannot reach one another", &ScenarioGenerator::hosts_cannot_reach_one_another, 1},
        Family{"data is dropped between hosts", &ScenarioGenerator::data_is_dropped_between_hosts, 1},
        Family{"every host is cut off", &ScenarioGenerator::every_host_is_cut_off, 1},
        Family{"refusing reducers", &ScenarioGenerator::refusing_reducers, 1},
        Family{"ranks trickle in", &ScenarioGenerator::ranks_trickle_in, 1},
        Family{"rank that stays stopped", &ScenarioGenerator::rank_that_stays_stopped, 1},
        Family{"rank whose data is dropped", &ScenarioGenerator::rank_whose_data_is_dropped, 1},
        Family{"killed rank", &ScenarioGenerator::killed_rank, 2},
        Family{"silent host", &ScenarioGenerator::silent_host, 1},
        Family{"aborted rank", &ScenarioGenerator::aborted_rank, 2},
        Family{"missing call", &ScenarioGenerator::missing_call, 1},
        Family{"different call", &ScenarioGenerator::different_call, 2},
        Family{"different settings", &ScenarioGenerator::different_settings, 1},
    };
    const Family* family = nullptr;
    size_t weights = 0;
    for (const Family& each : kFamilies) {
      weights += each.weight;
      if (random_.below(weights) < each.weight) family = &each;
    }
    scenario_.family = family->name;
    (this->*family->build)();
    return std::move(scenario_);
  }

  Scenario small(size_t pool_size) {
    scenario_.family = "small job";
    settings_ = {.world_size = 2, .chunk_bytes = 16, .window = 3, .lanes = 1};
    build_job(pool_size, {{{0, 10, 0, Kind::kAllReduce, Dtype::kFloat32}, 0, true},
                          {{0, 3, 0, Kind::kReduceScatter, Dtype::kInt32}, 20, true},
                          {{0, 9, 1, Kind::kBroadcast, Dtype::kFloat16}, 40, true}});
    scenario_.expected.within = 1s;
    return std::move(scenario_);
  }

  Scenario near_a_limit() {
    if (scenario_.seed % 4 == 0) {
      slow_reducer_is_named();
    } else if (scenario_.seed % 4 == 3) {
      new_reducers_are_found();
    } else {
      late_rank(scenario_.seed % 4 == 1);
    }
    return std::move(scenario_);
  }

 private:
  // ---- Limits, which a test on a real clock could only approach with sleeps ----

  // All ranks idle for longer than the timeout. Then one is late by a little less, or more, than it.
  void late_rank(bool is_in_time) {
    scenario_.family = is_in_time ? "rank just in time" : "rank just too late";
    draw_job(2, 1, 1s);
    set_timeouts(5s);
    for (WorkerSpec& spec : scenario_.workers) spec.steps[0].pause = 6s;
    scenario_.workers[culprit_].steps[0].pause += is_in_time ? 4700ms : 5300ms;
    scenario_.expected = {.blames_no_reducer = true};
    if (is_in_time) return;
    scenario_.expected.most_calls = 0;
    expect_culprit(Status::kTimedOut);
  }

  // Rank 0 must find a slow reducer within eight calls, each long enough for a sample of the rates.
  void slow_reducer_is_named() {
    scenario_.family = "slow reducer is named";
    settings_ = {.world_size = 2, .chunk_bytes = 8, .window = 16, .lanes = 1};
    build_job(3, std::vector<CallSpec>(8, {{0, 4000, 0, Kind::kAllReduce, Dtype::kInt64}}));
    scenario_.slow_reducer = some_reducer();
    scenario_.expected.warning = cat("reducer r", scenario_.slow_reducer, " is slow");
  }

  // Within 30 s of its start, each counts once, though some have two addresses.
  void new_reducers_are_found() {
    scenario_.family = "new reducers are found";
    draw_job(2, 4, kSilence);
    name_the_pool();
    scenario_.starts_at.assign(scenario_.pool_size(), 1s + random_.up_to(10s));
    scenario_.starts_at[0] = {};
    for (WorkerSpec& spec : scenario_.workers) spec.steps.back().pause = scenario_.starts_at[1] + 30s;
    scenario_.expected = {.reducers_in_use = scenario_.pool_size(), .blames_no_reducer = true};
  }

  // ---- Families that a job must survive ----

  void one_fault() {
    draw_job(1, 2, kSilence);
    Fault& fault = add_fault(some_kind(), some_reducer(), kNever);
    const bool is_silent = fault.kind == Fault::kFreeze || fault.kind == Fault::kPartition;
    // Before the first chunk, a job may wait a moment for a reducer that could be starting.
    fault.trigger->chunks = fault.moment == Moment::kAtOnce;
    scenario_.expected.longest_pause = is_silent ? 7s : 1s;
  }

  void one_reducer_stays_sound() {
    draw_job(1, 2);
    add_pauses();
    add_faults_sparing_one_reducer(random_.between(0, 6));
  }

  void every_fault_passes() {
    draw_job(1, 1);
    add_pauses();
    const size_t count = random_.between(1, 6);
    for (WorkerSpec& spec : scenario_.workers) spec.settings.host_silence = 60s;
    for (size_t index = 0; index < count; ++index) {
      Fault& fault =
          add_fault(random_.one_in(8) ? Fault::kFreezeWorker : some_kind(), some_reducer(), some_time());
      if (fault.kind == Fault::kFreezeWorker) fault.worker = some_worker();
    }
    // A rank whose connection is reset, and that is not back within a second, is taken for dead.
    if (std::ranges::find(scenario_.faults, Fault::kReset, &Fault::kind) == scenario_.faults.end()) return;
    for (Fault& fault : scenario_.faults) {
      if (fault.kind == Fault::kFreezeWorker || (fault.kind == Fault::kPartition && fault.layer == kControl))
        fault.length = random_.up_to(400ms / count);
    }
  }

  // One rank's sums are held up until the others are as far ahead as they can get, and then a reducer dies.
  void one_rank_leads() {
    draw_job(2, 1);
    scenario_.faults = {
        {Fault::kPartition, kAny, culprit_, kToWorker, kChunks, 200ms, Moment::kAtOnce, amid_chunks()},
        {.kind = Fault::kKill, .reducer = some_reducer(), .length = random_.up_to(400ms), .delay = 150ms}};
  }

  // Lanes run far ahead of one another, which is no reason to take a reducer out.
  void lossy_links() {
    draw_job(1, 2, kSilence);
    scenario_.loss_odds = random_.pick({10, 100});
    scenario_.expected.blames_no_reducer = random_.one_in(2);
    if (!scenario_.expected.blames_no_reducer) add_faults_sparing_one_reducer(random_.between(1, 3));
  }

  // Calls are long enough for the lead to change too, while a late rank or a lost packet keeps the ranks
  // apart.
  void changing_plans() {
    settings_ = {.world_size = static_cast<uint16_t>(random_.between(2, 3)),
                 .chunk_bytes = 8,
                 .window = random_.pick<size_t>({5, 40, 100}),
                 .most_window = 130,
                 .lanes = random_.between(1, 2)};
    std::vector<CallSpec> steps(random_.between(2, 8));
    for (CallSpec& step : steps) step = draw_step(random_.pick({8, 2000}));
    build_job(random_.between(2, 4), steps);
    scenario_.loss_odds = random_.pick({0, 30});
    for (int count = 0; count < 4; ++count) {
      if (random_.one_in(4)) add_faults_sparing_reducer(0, 1);
      scenario_.faults.push_back({.kind = Fault::kChangeWeights, .trigger = amid_chunks(5)});
    }
  }

  // Long enough for rank 0 to measure the pool and change the weights by itself.
  void slow_reducer() {
    settings_ = {.world_size = static_cast<uint16_t>(random_.between(2, 3)),
                 .chunk_bytes = 16,
                 .least_chunk_bytes = random_.pick<size_t>({8, 16}),
                 .window = 16,
                 .lanes = 1};
    std::vector<CallSpec> steps(20);
    for (CallSpec& step : steps) step = draw_step(80 * settings_.chunk_bytes);
    build_job(random_.between(2, 3), steps);
    scenario_.slow_reducer = some_reducer();
    add_faults_sparing_one_reducer(random_.below(3));
  }

  // Two ranks each lose a different one of two reducers. If it lasts, each is as good as dead to the other.
  void crossed_partitions() {
    draw_job(2, 2, kSilence);
    scenario_.limits.resize(2);
    for (WorkerSpec& spec : scenario_.workers) spec.settings.reducers.resize(2);
    const Duration length = random_.one_in(3) ? kNever : random_.up_to(settings_.host_silence);
    scenario_.faults = {
        {.kind = Fault::kPartition, .reducer = 0, .worker = 0, .length = length, .trigger = amid_chunks(2)},
        {.kind = Fault::kPartition, .reducer = 1, .worker = 1, .length = length}};
    if (length != kNever) return;
    scenario_.expected = {.status = Status::kPeerLost,
                          .words = {"lost rank", "cut off from the pool"},
                          .within = settings_.host_silence + 11s};
  }

  void flipped_bits() {
    draw_job(1, 1, kSilence);
    for (size_t count = random_.between(1, 2); count > 0; --count) add_fault(Fault::kFlip, kAny, kNever);
    scenario_.expected = {.longest_pause = 1s, .blames_no_reducer = true, .outlasts_closing = true};
  }

  // For longer than a host may be silent, in a call, between calls or while another rank closes.
  void stopped_ranks() {
    draw_job(2, 1);
    add_pauses();
    for (size_t count = random_.between(1, 2); count > 0; --count)
      add_fault(Fault::kFreezeWorker, kAny, random_.up_to(2 * settings_.host_silence)).worker = some_worker();
    scenario_.expected.outlasts_closing = true;
    if (scenario_.pool_size() > 1 && random_.one_in(2)) add_fault(Fault::kKill, some_reducer(), kNever);
  }

  // Hosts lose their links at one moment, and each gets its own back at another.
  void outage() {
    draw_job(2, 1);
    add_pauses();
    const auto cut = [this](size_t reducer, size_t worker) {
      const Duration length = random_.up_to(settings_.host_silence * 9 / 10);
      scenario_.faults.push_back(
          {.kind = Fault::kPartition, .reducer = reducer, .worker = worker, .length = length});
    };
    for (size_t worker = 0; worker < scenario_.workers.size(); ++worker) {
      if (worker == culprit_ || random_.one_in(2)) cut(kAny, worker);
    }
    for (size_t reducer = 0; reducer < scenario_.pool_size(); ++reducer) {
      if (random_.one_in(3)) cut(reducer, kAny);
    }
    scenario_.faults[0].trigger = amid_chunks();
    scenario_.expected.outlasts_closing = true;
  }

  // All but one are killed in quick succession, while the same chunks wait for a late rank.
  void reclaimed_reducers() {
    draw_job(2, 5);
    scenario_.workers[culprit_].steps[0].pause = 2s;
    for (size_t reducer = 1; reducer < scenario_.pool_size(); ++reducer)
      scenario_.faults.push_back(
          {.kind = Fault::kKill, .reducer = reducer, .delay = 100ms + random_.up_to(200ms)});
  }

  // As a Deployment's on spot machines do. One is there in the end, though perhaps not at the start.
  void reducers_come_and_go() {
    draw_job(1, random_.between(2, 6));
    name_the_pool();
    add_pauses();
    for (size_t reducer = 0; reducer < scenario_.pool_size(); ++reducer)
      scenario_.starts_at.push_back(random_.one_in(2) ? 0s : some_time());
    for (WorkerSpec& spec : scenario_.workers) spec.settings.host_silence = 60s;
    if (random_.one_in(4)) scenario_.workers[culprit_].steps.back().pause = 10s;
    for (size_t count = random_.between(0, 8); count > 0; --count) {
      const size_t reducer = some_reducer();
      add_fault(random_.pick({Fault::kKill, Fault::kDrain}), reducer,
                reducer > 0 && random_.one_in(3) ? kNever : some_time());
    }
  }

  // The whole pool goes for good, once the job has started, or there never is one.
  void own_reducers_take_over() {
    draw_job(2, 1);
    const bool are_known = random_.one_in(2);
    add_own_reducers(are_known);
    add_pauses();
    if (are_known && random_.one_in(3)) {
      for (WorkerSpec& spec : scenario_.workers) spec.settings.reducers.clear();
    }
    for (size_t reducer = 0; reducer < scenario_.dedicated(); ++reducer) {
      scenario_.faults.push_back({.kind = random_.pick({Fault::kKill, Fault::kDrain, Fault::kFreeze}),
                                  .reducer = reducer,
                                  .trigger = reducer == 0 ? std::optional(amid_chunks()) : std::nullopt,
                                  .delay = random_.up_to(reducer == 0 ? 0s : 100ms)});
    }
    add_faults_sparing_reducer(scenario_.dedicated() + culprit_, random_.below(4));
  }

  // The job runs on the pool, and outlasts an outage of it that is longer than a host may be silent.
  void hosts_cannot_reach_one_another() {
    draw_job(2, 1);
    add_own_reducers(random_.one_in(2));
    part_hosts(kControl);
    for (WorkerSpec& spec : scenario_.workers) {
      spec.starts_at += 10ms;
      spec.steps.push_back({{.kind = Kind::kBarrier}, 0, false, 100ms});
      spec.calls_in_flight = 1;
    }
    scenario_.expected.blames_no_reducer = random_.one_in(2);
    for (size_t reducer = 0; reducer < scenario_.dedicated() && !scenario_.expected.blames_no_reducer;
         ++reducer) {
      scenario_.faults.push_back({.kind = Fault::kKill,
                                  .reducer = reducer,
                                  .length = 2 * settings_.host_silence,
                                  .trigger = reducer == 0 ? std::optional(ByteTrigger{}) : std::nullopt});
    }
  }

  // As with a wrong MTU among the workers only. However many hosts there are, the job pauses once.
  void data_is_dropped_between_hosts() {
    settings_ = {.world_size = 5, .chunk_bytes = 8, .window = 16};
    build_job(1, std::vector<CallSpec>(3, {{0, 100, 0, Kind::kAllReduce, Dtype::kInt64}}));
    add_own_reducers(random_.one_in(2));
    part_hosts(random_.pick({kLaneHandshake, kChunks}));
    scenario_.expected = {.within = 5 * kSilence / 2};
  }

  // For longer than a host may be silent. Each still hears its own reducer, which misses all the others.
  void every_host_is_cut_off() {
    draw_job(2, 1, 1s);
    scenario_.colocated = 0;
    add_own_reducers(true);
    const Duration length = 3 * settings_.host_silence;
    for (WorkerSpec& spec : scenario_.workers) spec.steps.push_back({{.kind = Kind::kBarrier}, 0, false, 3s});
    for (size_t reducer = 0; reducer < scenario_.pool_size(); ++reducer) {
      for (size_t worker = 0; worker < scenario_.workers.size(); ++worker) {
        if (scenario_.is_colocated(reducer, worker)) continue;
        scenario_.faults.push_back({.kind = Fault::kPartition,
                                    .reducer = reducer,
                                    .worker = worker,
                                    .length = length,
                                    .delay = scenario_.faults.empty() ? 2s : 0s});
      }
    }
  }

  void refusing_reducers() {
    draw_job(1, 2, kSilence);
    const size_t willing = random_.one_in(4) ? kAny : some_reducer();
    for (size_t reducer = 0; reducer < scenario_.pool_size(); ++reducer) {
      if (reducer != willing && (willing == kAny || !random_.one_in(3))) scenario_.limits[reducer].jobs = 0;
    }
    set_timeouts(1s);
    if (willing == kAny)
      scenario_.expected = {.status = Status::kRefused, .words = {"r0", "r1", "--max-jobs"}};
  }

  // Each comes within the timeout of the one before, and the last well after that of the first.
  void ranks_trickle_in() {
    draw_job(3, 1, 1s);
    set_timeouts(2s);
    for (size_t rank = 0; rank < scenario_.workers.size(); ++rank)
      scenario_.workers[rank].starts_at = rank * 1500ms;
    scenario_.expected.blames_no_reducer = true;
  }

  // ---- Families that must end in an error ----

  void rank_that_stays_stopped() {
    draw_job(2, 1, 1s);
    const Duration timeout = settings_.host_silence + 3s;
    set_timeouts(timeout);
    scenario_.workers[culprit_].is_judged = false;
    scenario_.faults = {{.kind = Fault::kFreezeWorker, .worker = culprit_, .trigger = amid_chunks()}};
    scenario_.expected = {
        .words = {"stopped"}, .within = timeout + 4s, .not_before = timeout - 1s, .blames_no_reducer = true};
    expect_culprit(Status::kTimedOut);
  }

  // Its heartbeats pass and its chunks do not, as with a wrong MTU.
  void rank_whose_data_is_dropped() {
    draw_job(2, 1, 1s);
    set_timeouts(10s);
    for (WorkerSpec& spec : scenario_.workers) {
      // A chunk can slip through right behind its lane's Attach, so a long job would crawl on and on.
      spec.steps.resize(std::min<size_t>(spec.steps.size(), 6));
      // One more call, so that no rank is finished and closes.
      spec.steps.push_back({{.kind = Kind::kBarrier}, 0, false, 100ms});
      spec.calls_in_flight = 1;
    }
    scenario_.faults = {{.kind = Fault::kPartition,
                         .worker = culprit_,
                         .direction = random_.pick<size_t>({kAny, kToReducer, kToWorker}),
                         .layer = kChunks,
                         .trigger = ByteTrigger{}}};
    scenario_.expected.words = {"MTU"};
    expect_culprit(Status::kTimedOut);
  }

  void fail_culprit(Fault::Kind kind) {
    draw_job(2, 1, kSilence);
    add_pauses();
    set_timeouts(settings_.host_silence + 30s);
    scenario_.workers[culprit_].is_judged = false;
    scenario_.faults = {{.kind = kind,
                         .worker = culprit_,
                         .trigger = amid_chunks(),
                         .delay = random_.one_in(4) ? 100ms : 0s}};
    expect_culprit(Status::kPeerLost);
    if (scenario_.pool_size() > 1 && random_.one_in(4)) return add_faults_sparing_one_reducer(1);
    if (kind == Fault::kPartition) {
      scenario_.expected.not_before = settings_.host_silence;
      scenario_.expected.within = settings_.host_silence + 5s;
    } else {
      scenario_.expected.within = 2s;
      scenario_.expected.returns = kind == Fault::kAbort ? Returns::kAsOnCulprit : Returns::kAlike;
    }
  }

  void killed_rank() {
    fail_culprit(Fault::kKillWorker);
    if (scenario_.faults.size() == 1 && scenario_.seed % 8 == 0) {
      for (WorkerSpec& spec : scenario_.workers)
        spec.settings.silence = 6 * kSilence;  // which must not slow the news
    }
    if (!random_.one_in(3)) return;
    // A new process claims the same rank, and must not be taken for the old one.
    WorkerSpec successor = scenario_.workers[culprit_];
    successor.settings.rank_incarnation += 2;
    successor.settings.join_timeout = 2s;
    successor.starts_at = 500ms + random_.up_to(1s);
    scenario_.workers.push_back(successor);
    for (server::Limits& limits : scenario_.limits) limits.memory = 1 << 30;
  }

  void silent_host() {
    fail_culprit(Fault::kPartition);
    scenario_.faults[0].direction = random_.pick<size_t>({kAny, kToReducer});
  }

  void aborted_rank() {
    fail_culprit(Fault::kAbort);
    scenario_.workers[culprit_].aborts = true;
    if (random_.one_in(2)) return;
    scenario_.faults.clear();
    scenario_.workers[culprit_].steps.resize(random_.between(1, scenario_.workers[0].steps.size()));
  }

  // One rank closes early, or is too slow.
  void missing_call() {
    draw_job(2, 1, 1s);
    WorkerSpec& spec = scenario_.workers[culprit_];
    const size_t place = random_.below(spec.steps.size());
    scenario_.expected = {.most_calls = place, .returns = Returns::kAlike};
    if (random_.one_in(2)) {
      spec.steps.resize(place);
      return expect_culprit(Status::kPeerLost);
    }
    spec.steps[place].pause = 10s;
    set_timeouts(2s);
    expect_culprit(Status::kTimedOut);
    scenario_.expected.words.push_back(cat("call ", place + 1, ","));
  }

  void different_call() {
    draw_job(2, 1);
    std::vector<CallSpec>& steps = scenario_.workers[culprit_].steps;
    const size_t place = random_.below(steps.size());
    const proto::Call usual = steps[place].call;
    if (usual.kind != Kind::kBarrier && random_.one_in(2)) ++steps[place].call.count;
    while (describe(steps[place].call) == describe(usual))
      steps[place] = draw_step(2 * settings_.chunk_bytes);
    scenario_.expected = {.words = {cat("call ", place + 1, ":"), describe(usual, settings_.labels),
                                    describe(steps[place].call, settings_.labels)},
                          .most_calls = place};
    expect_culprit(Status::kMismatch);
    if (settings_.world_size == 2) scenario_.expected.culprit = 1;  // a tie goes to rank 0
    if (scenario_.pool_size() > 1 && random_.one_in(3)) return add_faults_sparing_one_reducer(1);
    scenario_.expected.returns = Returns::kAlike;
  }

  void different_settings() {
    draw_job(2, 1, kSilence);
    client::CoreSettings& settings = scenario_.workers[culprit_].settings;
    scenario_.expected.most_calls = 0;
    expect_culprit(Status::kMismatch);
    const size_t what = random_.below(3);
    scenario_.expected.words.emplace_back(std::array{"world size", "ALLSUM_WINDOW", "claim"}[what]);
    if (what == 0) ++settings.world_size;
    if (what == 1) ++settings.most_window;
    if (what == 2) scenario_.workers[(culprit_ + 1) % scenario_.workers.size()].settings.rank = culprit_;
  }
};

}  // namespace

Scenario random_scenario(uint64_t seed) {
  return Random(seed).one_in(4) ? elastic_scenario(seed) : ScenarioGenerator(seed).random();
}

Scenario limit_scenario(uint64_t seed) { return ScenarioGenerator(seed).near_a_limit(); }

Scenario small_scenario(size_t pool_size) { return ScenarioGenerator(pool_size).small(pool_size); }

}  // namespace allsum::sim
