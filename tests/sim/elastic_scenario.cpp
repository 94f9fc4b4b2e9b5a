// Families of scenarios in which a job shrinks and grows.
#include "tests/sim/scenario_builder.hpp"

namespace allsum::sim {
namespace {

// With its joiners.
constexpr uint16_t kMostRanks = 6;

class ElasticGenerator : ScenarioBuilder {
 public:
  using ScenarioBuilder::ScenarioBuilder;

  Scenario random() {
    using Family = std::pair<std::string_view, void (ElasticGenerator::*)()>;
    const auto [name, build] = random_.pick<Family>({
        {"a job outlives a rank", &ElasticGenerator::one_rank_dies},
        {"a rank dies while another lags", &ElasticGenerator::one_survivor_lags},
        {"a generation does not start on one member", &ElasticGenerator::one_member_opens_no_lane},
        {"a job outlives a silent host", &ElasticGenerator::one_host_falls_silent},
        {"a job outlives a host and its own reducer", &ElasticGenerator::own_reducer_goes_too},
        {"ranks die, leave and join", &ElasticGenerator::ranks_come_and_go},
        {"ranks die while reducers fail", &ElasticGenerator::reducers_fail_too},
        {"a job is split in two", &ElasticGenerator::split},
        {"a job is split during a change", &ElasticGenerator::split_during_a_change},
        {"a rank is cut off during a change", &ElasticGenerator::cut_off_during_a_change},
        {"anything happens to a job that changes", &ElasticGenerator::anything},
    });
    scenario_.family = name;
    (this->*build)();
    return std::move(scenario_);
  }

  Scenario small(bool joins) {
    scenario_.family = joins ? "small join" : "small shrink";
    settings_ = {
        .world_size = static_cast<uint16_t>(joins ? 2 : 3), .chunk_bytes = 16, .window = 3, .lanes = 1};
    settings_.open_as = "job";
    const CallSpec step{{0, 10, 0, Kind::kAllReduce, Dtype::kUint32}, 0, true};
    build_job(1, std::vector(joins ? 3 : 2, step));
    scenario_.drifts = true;
    scenario_.regroups_every = joins ? 1 : 2;
    if (joins) {
      for (WorkerSpec& spec : scenario_.workers) spec.steps[0].pause = spec.steps[1].pause = 200ms;
      add_joiner(0s).settings.join_timeout = 3s;
    } else {
      // Rank 2 lacks the sums that rank 1 has.
      scenario_.faults = {{.kind = Fault::kPartition,
                           .worker = 2,
                           .direction = kToWorker,
                           .layer = kChunks,
                           .length = 1500ms},
                          {.kind = Fault::kKillWorker, .worker = 0, .delay = 100ms}};
    }
    return std::move(scenario_);
  }

 private:
  void draw(size_t least_ranks, size_t least_reducers, Duration silence = {}, bool only_sums = false) {
    settings_.open_as = "job";
    draw_job(least_ranks, least_reducers, silence);
    const uint16_t world_size = random_.between(least_ranks, 5);
    only_sums = random_.one_in(2) || only_sums;
    settings_.world_size = kMostRanks;  // for calls that suit every generation
    std::vector<CallSpec> steps(random_.between(4, 10));
    for (CallSpec& step : steps) {
      do {
        step = draw_step(settings_.chunk_bytes * random_.pick({1, 4, 10}));
      } while (only_sums && step.call.kind != Kind::kAllReduce);
    }
    // The job that draw_job() has built gives only its settings.
    const size_t pool_size = std::exchange(scenario_.limits, {}).size();
    scenario_.workers.clear();
    settings_.reducers.clear();
    settings_.world_size = world_size;
    settings_.host_silence = 2 * settings_.silence;
    traffic_ = 0;
    build_job(pool_size, steps);
    // Two generations are there at once.
    for (server::Limits& limits : scenario_.limits) {
      limits.memory = 1 << 30;
      limits.jobs = 16;
    }
    scenario_.regroups_every = random_.between(1, 5);
    set_timeouts(60s);
  }

  WorkerSpec& add_joiner(Time starts_at) {
    WorkerSpec spec = scenario_.workers[0];
    spec.starts_at = starts_at;
    spec.leaves_at = kAny;
    spec.settings.job = cat("job/joining/", scenario_.workers.size());
    spec.settings.is_joiner = true;
    spec.settings.rank = 0;
    spec.settings.world_size = 1;
    spec.settings.labels = {};
    spec.settings.rank_incarnation = random_.next() | 1;
    spec.settings.join_timeout = 10s;
    return scenario_.workers.emplace_back(spec);
  }

  // Steps take long enough for them to be seen.
  void add_joiners() {
    const Duration pause = random_.up_to(300ms);
    for (WorkerSpec& spec : scenario_.workers) {
      for (CallSpec& step : spec.steps) step.pause = pause;
    }
    for (size_t left = random_.between(1, 2); left > 0 && scenario_.workers.size() < kMostRanks; --left)
      add_joiner(random_.up_to(3 * pause));
  }

  // The first comes once the job has started, and later ones during a settlement or a change.
  Fault& add_timed(Fault fault) {
    if (scenario_.faults.empty() && (scenario_.workers.size() == settings_.world_size || random_.one_in(2))) {
      fault.moment = Moment::kAllStarted;
      fault.trigger = amid_chunks();
    } else {
      fault.moment = scenario_.faults.empty() || !random_.one_in(3) ? Moment::kChange : Moment::kRecovery;
      fault.trigger = {random_.below(settings_.world_size * scenario_.pool_size() * 1200), std::nullopt};
      if (random_.one_in(3)) fault.trigger = {random_.below(settings_.world_size * 800), true};
    }
    return scenario_.faults.emplace_back(fault);
  }

  void add_deaths(size_t count) {
    for (; count > 0; --count)
      add_timed({.kind = Fault::kKillWorker, .worker = random_.below(scenario_.workers.size())});
  }

  // Each side keeps some of the reducers, and only its own ranks reach those. Gives the ranks of one side.
  proto::Ranks add_split(Duration length) {
    const size_t first = scenario_.faults.size();
    const size_t sides = random_.between(1, (size_t{1} << scenario_.workers.size()) - 2);
    const size_t border = random_.between(1, scenario_.pool_size() - 1);
    for (size_t worker = 0; worker < scenario_.workers.size(); ++worker) {
      for (size_t reducer = 0; reducer < scenario_.pool_size(); ++reducer) {
        if ((reducer < border) == ((sides >> worker & 1) != 0)) continue;
        const Fault cut{.kind = Fault::kPartition, .reducer = reducer, .worker = worker, .length = length};
        scenario_.faults.size() == first ? add_timed(cut) : scenario_.faults.emplace_back(cut);
      }
    }
    return proto::ranks_where(scenario_.workers.size(),
                              [&](size_t worker) { return (sides >> worker & 1) != 0; });
  }

  void judge_none() {
    for (WorkerSpec& spec : scenario_.workers) spec.is_judged = false;
  }

  // ---- Families ----

  void one_rank_dies() {
    draw(2, 1, kSilence);
    add_deaths(1);
    scenario_.expected.longest_pause = 2s;
  }

  // The others are as far ahead of it as they can get.
  void one_survivor_lags() {
    draw(3, 1, kSilence);
    add_timed({.kind = Fault::kPartition,
               .worker = culprit_,
               .direction = kToWorker,
               .layer = kChunks,
               .length = 1500ms});
    scenario_.faults.push_back({.kind = Fault::kKillWorker, .worker = some_worker(), .delay = 100ms});
    add_deaths(random_.below(2));
  }

  // For longer than a generation may take to start.
  void one_member_opens_no_lane() {
    draw(3, 1, 2s);
    scenario_.workers[(culprit_ + 1) % settings_.world_size].leaves_at = 0;
    scenario_.faults = {
        {.kind = Fault::kPartition,
         .worker = culprit_,
         .layer = kLaneHandshake,
         .length = 5s,
         .moment = Moment::kChange,
         .trigger = ByteTrigger{.bytes = random_.between(1, 300), .chunks = false, .worker = culprit_}}};
  }

  void one_host_falls_silent() {
    draw(3, 1, kSilence);
    add_timed({.kind = Fault::kPartition,
               .worker = culprit_,
               .length = random_.pick({kNever, settings_.host_silence + random_.up_to(kSilence)})});
    scenario_.workers[culprit_].is_judged = false;
    scenario_.expected.longest_pause = settings_.host_silence + 2s;
  }

  void own_reducer_goes_too() {
    draw(3, 1, kSilence);
    scenario_.colocated = 0;
    const bool are_known = random_.one_in(2);
    add_own_reducers(are_known);
    if (are_known && random_.one_in(2)) {
      for (WorkerSpec& spec : scenario_.workers) spec.settings.reducers.clear();
    }
    add_timed({.kind = Fault::kKillWorker, .worker = culprit_});
    scenario_.faults.push_back({.kind = Fault::kKill, .reducer = scenario_.dedicated() + culprit_});
    scenario_.expected.longest_pause = 2s;
  }

  void ranks_come_and_go() {
    draw(2, 1);
    if (random_.one_in(2)) scenario_.workers[culprit_].leaves_at = random_.below(6);
    add_joiners();
    add_deaths(random_.below(4));
    if (scenario_.faults.empty()) scenario_.expected.longest_pause = 500ms;
  }

  // Reducer 0 stays sound, and so knows which ranks have ended.
  void reducers_fail_too() {
    draw(2, 2);
    if (random_.one_in(2)) add_joiners();
    for (size_t count = random_.between(1, 3); count > 0; --count) {
      add_deaths(scenario_.faults.empty() ? 1 : random_.below(2));
      add_timed({.kind = random_.pick({Fault::kKill, Fault::kDrain, Fault::kFreeze}),
                 .reducer = random_.between(1, scenario_.pool_size() - 1),
                 .length = random_.one_in(3) ? kNever : some_time()});
    }
  }

  // The side with the quorum must go on. After another kind of call, some of it could end the job alone.
  void split() {
    draw(2, 2, {}, true);
    scenario_.colocated = 0;  // a rank that hears only its own host takes itself to be the one cut off
    const proto::Ranks side = add_split(random_.one_in(2) ? kNever : 3 * settings_.host_silence);
    const uint16_t size = settings_.world_size;
    const bool wins = 2 * side.size() > size || (2 * side.size() == size && side.contains(0));
    for (uint16_t rank = 0; rank < size; ++rank)
      scenario_.workers[rank].is_judged = side.contains(rank) == wins;
  }

  void split_during_a_change() {
    draw(3, 2);
    random_.one_in(2) ? add_joiners() : add_deaths(1);
    add_split(random_.one_in(2) ? kNever : random_.up_to(3 * settings_.host_silence));
    judge_none();
  }

  // It comes back to find that the others have left this generation, and must not take them for dead.
  // Reducers pass on only the first Leave, which here is that of a rank that aborts.
  void cut_off_during_a_change() {
    draw(3, 1, 2s);
    add_timed({.kind = Fault::kAbort, .worker = (culprit_ + 1U) % settings_.world_size});
    scenario_.faults.push_back(
        {.kind = Fault::kPartition,
         .worker = culprit_,
         .length = 2 * settings_.host_silence + random_.up_to(settings_.host_silence),
         .moment = Moment::kChange,
         .trigger = ByteTrigger{.bytes = random_.between(1, 600), .chunks = false, .worker = culprit_}});
    judge_none();
  }

  // No rank need be left in the end, but nothing may be wrong.
  void anything() {
    draw(2, 2);
    if (random_.one_in(2)) add_joiners();
    for (size_t count = random_.between(2, 5); count > 0; --count) {
      const Duration length = random_.one_in(3) ? kNever : random_.up_to(3 * settings_.host_silence);
      const size_t worker = random_.below(scenario_.workers.size());
      const Fault::Kind kind =
          random_.pick({Fault::kKillWorker, Fault::kFreezeWorker, Fault::kAbort, Fault::kKill,
                        Fault::kPartition, Fault::kPartition, Fault::kReset, Fault::kFlip});
      const bool hits_all_paths = kind == Fault::kPartition && random_.one_in(2);
      add_timed({.kind = kind,
                 .reducer = hits_all_paths ? kAny : some_reducer(),
                 .worker = worker,
                 .length = length});
      if (random_.one_in(5)) add_split(length);
    }
    judge_none();
  }
};

}  // namespace

Scenario elastic_scenario(uint64_t seed) { return ElasticGenerator(seed).random(); }

Scenario small_shrink() { return ElasticGenerator(1).small(false); }

Scenario small_join() { return ElasticGenerator(2).small(true); }

}  // namespace allsum::sim
