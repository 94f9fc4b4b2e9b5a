#pragma once

#include "common/base/text.hpp"
#include "tests/sim/buffers.hpp"
#include "tests/sim/scenario.hpp"

namespace allsum::sim {

using proto::Dtype;
using proto::Kind;
using proto::Status;

// The default, for which the documented times hold.
constexpr Duration kSilence = 5s;

// The random parts that scenarios are made of: a job, its calls, and single faults. The order of the draws
// decides what a seed means.
class ScenarioBuilder {
 public:
  explicit ScenarioBuilder(uint64_t seed) : random_(~seed) { scenario_.seed = seed; }

 protected:
  // ---- The job ----

  void draw_job(size_t least_ranks, size_t least_reducers, Duration silence = {}) {
    settings_.world_size = random_.one_in(10) ? random_.between(least_ranks, 5) : random_.between(2, 3);
    settings_.chunk_bytes = random_.pick({8, 16, 40, 64, 104, 256, 256, 2048});
    settings_.least_chunk_bytes =
        random_.one_in(2) ? settings_.chunk_bytes : (settings_.chunk_bytes + 24) / 32 * 8;
    settings_.window = random_.pick({1, 2, 2, 3, 4, 5, 7, 16});
    settings_.most_window = settings_.window + random_.pick({0, 1, 9});
    settings_.lanes = random_.pick({1, 1, 2, 3});
    settings_.silence = silence > 0s ? silence : random_.pick<Duration>({1s, 1s, 2s, kSilence});
    // The default is slow to simulate.
    settings_.host_silence = random_.one_in(8) ? 60s : 4 * settings_.silence;
    settings_.balances = random_.one_in(2);
    scenario_.colocated = random_.one_in(4) ? random_.between(1, settings_.world_size) : 0;
    scenario_.drifts = random_.one_in(5);

    const bool is_long = random_.one_in(2000);
    std::vector<CallSpec> steps(is_long ? 2000 : random_.between(1, 6));
    for (CallSpec& step : steps)
      step = draw_step(is_long ? 4 : settings_.chunk_bytes * random_.pick({1, 4, 10}));
    build_job(std::max<size_t>(least_reducers, random_.pick({1, 2, 2, 2, 3, 3, 4})), steps);
  }

  CallSpec draw_step(size_t most_bytes) {
    proto::Call call{.kind = random_.one_in(2) ? Kind::kAllReduce : static_cast<Kind>(random_.below(6))};
    call.dtype =
        random_.one_in(4) ? Dtype::kFloat32 : static_cast<Dtype>(random_.below(proto::kDtypeNames.size()));
    if (scenario_.drifts) call.dtype = Dtype::kUint32;
    if (reduces(call.kind)) call.op = static_cast<proto::Op>(random_.below(proto::kOpNames.size()));
    if (reduces(call.kind) && !scenario_.drifts && random_.one_in(3)) make_narrow(call);
    if (has_root(call.kind)) call.root = random_.below(settings_.world_size);
    // With room for different_call() to make it longer, or give it a part for each rank.
    const size_t most = kTableElements / settings_.world_size - 1;
    if (call.kind != Kind::kBarrier)
      call.count = random_.between(0, std::min(most, call.format().elements_in(most_bytes)));
    return {call, random_.between(0, (most - call.count) * settings_.world_size), !random_.one_in(3)};
  }

  void make_narrow(proto::Call& call) {
    using proto::Wire;
    const bool fits_a_group = settings_.chunk_bytes >= proto::kInt8GroupBytes;
    call.wire = fits_a_group && !random_.one_in(4) ? Wire::kInt8 : random_.pick({Wire::kFp16, Wire::kBf16});
    call.op = random_.pick({proto::Op::kSum, proto::Op::kAvg});
    call.dtype = call.wire != Wire::kInt8
                     ? Dtype::kFloat32
                     : random_.pick({Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16});
  }

  void build_job(size_t pool_size, const std::vector<CallSpec>& steps) {
    settings_.job = "job";
    settings_.most_window = std::max(settings_.most_window, settings_.window);
    if (scenario_.seed % 5 == 0) settings_.most_unused_entries = scenario_.seed % 2;
    if (scenario_.seed % 4 == 0) settings_.labels = {{70, 71, 72, 73, 74, 75}};
    for (size_t reducer = 0; reducer < pool_size; ++reducer) {
      settings_.reducers.push_back(cat("r", reducer));
      // Now and then so little that the buffers shrink to one frame.
      const uint64_t memory = random_.one_in(4) ? settings_.world_size * 150'000 : 1 << 30;
      scenario_.limits.push_back(
          {.memory = memory, .connections = 1000, .jobs = 8, .lanes = random_.between(1, 3)});
    }
    for (uint16_t rank = 0; rank < settings_.world_size; ++rank) {
      WorkerSpec& spec = scenario_.workers.emplace_back(
          WorkerSpec{settings_, steps, random_.between(1, 3), random_.up_to(2ms)});
      spec.settings.rank = rank;
      spec.settings.rank_incarnation = random_.next() | 1;
      spec.settings.io_threads = random_.pick({1, 1, 2, 3});
      spec.settings.skips_zeros = !random_.one_in(4);
      spec.zero_copy = random_.one_in(2);
    }
    for (const CallSpec& step : steps) {
      const size_t bytes = step.call.format().bytes_for(step.call.count);
      traffic_ += settings_.world_size *
                  (2 * bytes + 2 * proto::kHeaderBytes * (1 + bytes / settings_.least_chunk_bytes));
    }
    culprit_ = random_.below(settings_.world_size);
  }

  // The pool's reducers so far go by one name.
  void name_the_pool() {
    for (WorkerSpec& spec : scenario_.workers) spec.settings.reducers = {"pool"};
  }

  // Either all ranks know of them from the start, or each announces its own through the pool.
  void add_own_reducers(bool are_known) {
    for (WorkerSpec& owner : scenario_.workers) {
      const proto::OwnReducer own{"host", static_cast<uint16_t>(scenario_.pool_size()),
                                  cat("secret", owner.settings.rank)};
      scenario_.limits.push_back(scenario_.limits[0]);
      ++scenario_.own_reducers;
      owner.settings.host = owner.settings.rank;
      if (!are_known) owner.settings.own_reducer = own;
      for (WorkerSpec& spec : scenario_.workers) {
        if (are_known) spec.settings.own_reducers.push_back(own);
      }
    }
  }

  // Pauses between calls leave time for reducers to come back while the job runs.
  void add_pauses() {
    for (size_t pauses = random_.below(3); pauses > 0; --pauses) {
      std::vector<CallSpec>& steps = scenario_.workers[some_worker()].steps;
      steps[random_.below(steps.size())].pause =
          random_.up_to(random_.one_in(20) ? 4 * settings_.silence : 200ms);
    }
  }

  void set_timeouts(Duration timeout) {
    for (WorkerSpec& spec : scenario_.workers) spec.settings.timeout = spec.settings.join_timeout = timeout;
  }

  // ---- Faults ----

  size_t some_worker() { return random_.below(settings_.world_size); }
  size_t some_reducer() { return random_.below(scenario_.pool_size()); }
  Duration some_time() { return random_.up_to(random_.one_in(3) ? 2 * settings_.silence : 100ms); }
  ByteTrigger amid_chunks(size_t fraction = 1) { return {random_.below(traffic_ / fraction + 1)}; }

  Fault& add_fault(Fault::Kind kind, size_t reducer, Duration length) {
    Fault fault{.kind = kind, .reducer = reducer, .length = length};
    if (kind == Fault::kPartition) {
      fault.worker = random_.one_in(3) ? kAny : some_worker();
      fault.direction = random_.pick<size_t>({kAny, kToReducer, kToWorker});
      fault.layer = random_.pick({kControl, kControl, kLaneHandshake, kChunks});
    }
    const size_t when = random_.below(10);
    if (when < 5) {
      fault.trigger = amid_chunks(scenario_.faults.size() + 1);
    } else {
      // The first fault comes while the job joins, and later ones amid a recovery's messages or replay.
      fault.moment = when == 9                  ? Moment::kClose
                     : scenario_.faults.empty() ? Moment::kAtOnce
                                                : Moment::kRecovery;
      fault.trigger = {random_.below(settings_.world_size * scenario_.pool_size() * (when == 9 ? 40 : 200)),
                       when == 8};
    }
    return scenario_.faults.emplace_back(fault);
  }

  Fault::Kind some_kind() {
    return random_.pick({Fault::kKill, Fault::kKill, Fault::kDrain, Fault::kFreeze, Fault::kReset,
                         Fault::kReset, Fault::kPartition, Fault::kPartition, Fault::kChangeWeights,
                         Fault::kChangeWeights, Fault::kGrow, Fault::kFlip});
  }

  // No rank gets through to another's own reducer, from this layer on.
  void part_hosts(Layer layer) {
    for (size_t reducer = scenario_.dedicated(); reducer < scenario_.pool_size(); ++reducer) {
      for (size_t worker = 0; worker < scenario_.workers.size(); ++worker) {
        if (!scenario_.is_colocated(reducer, worker))
          scenario_.faults.push_back(
              {.kind = Fault::kPartition, .reducer = reducer, .worker = worker, .layer = layer});
      }
    }
  }

  void add_faults_sparing_one_reducer(size_t count) { add_faults_sparing_reducer(some_reducer(), count); }

  void add_faults_sparing_reducer(size_t sound, size_t count) {
    for (; count > 0; --count) {
      const size_t other = (sound + random_.between(1, scenario_.pool_size() - 1)) % scenario_.pool_size();
      add_fault(some_kind(), other, random_.one_in(3) ? kNever : some_time());
    }
  }

  void expect_culprit(Status status) {
    scenario_.expected.status = status;
    scenario_.expected.culprit = culprit_;
    scenario_.expected.words.push_back(cat("rank ", settings_.labels.of(culprit_)));
  }

  Random random_;
  Scenario scenario_;
  client::CoreSettings settings_;
  size_t traffic_ = 0;  // about how many bytes the lanes will carry
  size_t culprit_ = 0;
};

}  // namespace allsum::sim
