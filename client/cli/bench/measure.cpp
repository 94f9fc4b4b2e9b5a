#include "client/cli/bench/measure.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <climits>
#include <cstring>
#include <set>
#include <thread>

#include "client/cli/bench/pattern.hpp"
#include "client/cli/bench/times.hpp"
#include "client/cli/bench/traffic.hpp"
#include "client/cli/input/wire.hpp"
#include "client/cli/report/display.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

using proto::Kind;
using proto::Op;
using proto::Wire;

size_t round_up_to_cache_line(size_t bytes) { return (bytes + 63) / 64 * 64; }

enum class Mode { kOutOfPlace, kInPlace, kWithGaps };

// What a ring would have to move over each link for one byte of the size.
double bus_factor(Kind kind, int world_size) {
  const double share = (world_size - 1.0) / world_size;
  if (kind == Kind::kAllReduce) return 2 * share;
  return is_sharded(kind) ? share : 1;
}

// A stretch of the input whose groups count from its own start: a call's input, a rank's part of that in a
// reduce-scatter, or a bucket.
struct Stretch {
  size_t offset;  // in bytes
  size_t count;
  Wire wire;
  uint64_t first;  // its position in the pattern

  uint64_t next_first() const { return first + divide_up(count, TestPattern::kGroup) * TestPattern::kGroup; }
};

std::vector<Stretch> stretches_of(const Collective& call, const RunContext& run) {
  const size_t element = proto::size_of(call.dtype);
  const bool is_sum = proto::reduces(call.kind) && (call.op == Op::kSum || call.op == Op::kAvg);
  const Wire named = is_sum && run.crosses_wire ? run.options.wire : Wire::kExact;
  std::vector<Stretch> all;
  size_t offset = 0;
  const auto add = [&](size_t count, size_t call_bytes) {
    all.push_back({offset, count, wire_of_sum(named, call.dtype, static_cast<double>(call_bytes)),
                   all.empty() ? 0 : all.back().next_first()});
    offset += count * element;
  };
  if (run.options.replay) {
    for (const Bucket& bucket : run.options.replay->buckets) add(bucket.count, bucket.count * element);
  } else {
    const int parts = call.kind == Kind::kReduceScatter ? run.comm.world_size() : 1;
    for (int part = 0; part < parts; ++part) add(call.count, whole_bytes(call, parts));
  }
  return all;
}

// Times and checks one collective in one mode. Each call in flight has its own slot of buffers.
class TimedCollective {
 public:
  TimedCollective(const Collective& call, Mode mode, RunContext& run) : call_(call), mode_(mode), run_(run) {
    for (const Stretch& stretch : stretches_) wires_.insert(stretch.wire);
    for (const Wire wire : wires_) safe_repeats_ = std::min(safe_repeats_, safe_repeats(spec(0, wire)));
  }

  Measurement run() {
    show("warming up");
    fill(0);
    for (int i = 0; i < options_.warmups; ++i) {
      refill_if_due();
      iterate();
    }
    Measurement result = time_iterations();
    if (options_.checks == 0 || !has_one_right_result()) return result;

    show("checking");
    uint64_t wrong_here = 0;
    for (int round = 1; round <= options_.checks; ++round) {
      fill(round);
      iterate();
      wrong_here += count_wrong(round);
    }
    uint64_t wrong = 0;
    run_.all_ranks.allreduce(&wrong_here, &wrong, 1);
    result.wrong = std::max(wrong, wrong_here);  // the all-reduce that sums them may itself be wrong
    return result;
  }

 private:
  // Elements in the backend's memory, and the part of a pattern that they should equal.
  struct BufferRange {
    size_t offset;
    size_t bytes;
    const TestPattern& pattern;
    uint64_t first;
  };

  size_t slots() const { return static_cast<size_t>(options_.calls_per_iteration); }
  size_t rank() const { return static_cast<size_t>(comm_.rank()); }
  size_t part_bytes() const { return call_.count * proto::size_of(call_.dtype); }
  size_t bytes() const { return whole_bytes(call_, comm_.world_size()); }
  size_t stride() const { return round_up_to_cache_line(bytes()); }

  size_t in(size_t slot) const {
    return slot * stride() + (call_.kind == Kind::kAllGather ? rank() * part_bytes() : 0);
  }

  size_t out(size_t slot) const {
    return (in_place_ ? slot : slots() + slot) * stride() +
           (call_.kind == Kind::kReduceScatter ? rank() * part_bytes() : 0);
  }

  // NCCL averages by multiplying each input by a rounded 1/n, so the result may depend on its order.
  bool has_one_right_result() const {
    const auto gpus = static_cast<unsigned>(run_.backend.gpus_per_node());
    return call_.op != Op::kAvg || call_.dtype <= proto::Dtype::kUint64 || std::popcount(gpus) <= 1;
  }

  TestPattern::Spec spec(int round, Wire wire) const {
    const auto job = static_cast<uint64_t>(run_.all_ranks.rank() / comm_.world_size());
    const uint64_t seed = (static_cast<uint64_t>(options_.seed) + job) << 32 | static_cast<uint64_t>(round);
    return {call_.dtype, call_.op, comm_.world_size(), seed, wire, run_.nodes};
  }

  // Each slot has its own range of positions, so that no two calls in flight carry the same values.
  BufferRange range_of(const Stretch& stretch, size_t slot, size_t offset, const TestPattern& pattern) const {
    return {offset, stretch.count * proto::size_of(call_.dtype), pattern,
            slot * stretches_.back().next_first() + stretch.first};
  }

  void for_each_output(int round, const std::function<void(const BufferRange&)>& visit) const {
    if (call_.kind == Kind::kReduce && comm_.rank() != call_.root) return;
    const int parts = call_.kind == Kind::kAllGather ? comm_.world_size() : 1;
    const auto ours =
        call_.kind == Kind::kReduceScatter ? std::span(stretches_).subspan(rank(), 1) : std::span(stretches_);
    for (const Wire wire : wires_) {
      for (int part = 0; part < parts; ++part) {
        const TestPattern pattern =
            proto::reduces(call_.kind)
                ? TestPattern::reduction(spec(round, wire))
                : TestPattern::input(spec(round, wire), has_root(call_.kind) ? call_.root : part);
        for (const Stretch& stretch : ours) {
          const size_t offset = static_cast<size_t>(part) * part_bytes() + stretch.offset - ours[0].offset;
          for (size_t slot = 0; slot < slots() && stretch.wire == wire; ++slot)
            visit(range_of(stretch, slot, out(slot) + offset, pattern));
        }
      }
    }
  }

  void for_each_block(const BufferRange& range,
                      const std::function<void(size_t, std::span<std::byte>)>& visit) {
    std::vector<std::byte> storage(std::min(range.bytes, kBlockBytes));
    for (size_t done = 0; done < range.bytes; done += kBlockBytes) {
      const std::span block(storage.data(), std::min(range.bytes - done, kBlockBytes));
      range.pattern.generate(range.first + done / proto::size_of(call_.dtype), block);
      visit(range.offset + done, block);
    }
  }

  // Writes the inputs. Other outputs are set to wrong values, so that a call that does nothing cannot pass.
  void fill(int round) {
    iterations_since_fill_ = 0;
    if (!in_place_ || call_.kind == Kind::kAllGather) {
      for_each_output(round, [this](const BufferRange& right) {
        for_each_block(right, [this](size_t offset, std::span<std::byte> block) {
          for (std::byte& byte : block) byte = ~byte;
          run_.backend.write(offset, block);
        });
      });
    }
    for (const Wire wire : wires_) {
      const TestPattern pattern = TestPattern::input(spec(round, wire), comm_.rank());
      for (const Stretch& stretch : stretches_) {
        for (size_t slot = 0; slot < slots() && stretch.wire == wire; ++slot) {
          for_each_block(
              range_of(stretch, slot, in(slot) + stretch.offset, pattern),
              [this](size_t offset, std::span<std::byte> block) { run_.backend.write(offset, block); });
        }
      }
    }
  }

  uint64_t count_wrong(int round) {
    const size_t element = proto::size_of(call_.dtype);
    std::vector<std::byte> found(std::min(bytes(), kBlockBytes));
    uint64_t wrong = 0;
    for_each_output(round, [&](const BufferRange& range) {
      for_each_block(range, [&](size_t offset, std::span<std::byte> right) {
        run_.backend.read(offset, {found.data(), right.size()});
        if (std::memcmp(found.data(), right.data(), right.size()) == 0) return;
        for (size_t at = 0; at < right.size(); at += element) {
          wrong += std::memcmp(&found[at], &right[at], element) != 0 ? 1 : 0;
        }
      });
    });
    return wrong;
  }

  // Posts each bucket at a fixed time, since a GPU computes the next one without waiting for the network.
  void post_buckets() {
    std::chrono::time_point<Clock, Seconds> ready = Clock::now();
    Collective call = call_;
    size_t offset = 0;
    for (const Bucket& bucket : options_.replay->buckets) {
      ready += Seconds(bucket.gap);
      if (mode_ == Mode::kWithGaps) std::this_thread::sleep_until(ready);
      call.count = bucket.count;
      run_.backend.post(call, offset, offset);
      offset += whole_bytes(call, 1);
    }
  }

  void iterate() {
    if (options_.replay) {
      post_buckets();
    } else {
      for (size_t slot = 0; slot < slots(); ++slot) run_.backend.post(call_, in(slot), out(slot));
    }
    run_.backend.wait();
    ++iterations_since_fill_;
  }

  // Repeated in place, sums and products run to Inf, or to zeros, which would stay off the wire and flatter
  // the figures. So the inputs are written afresh, between timings, as seldom as that allows.
  bool refill_if_due() {
    if (!in_place_ || !proto::reduces(call_.kind) || iterations_since_fill_ < safe_repeats_) return false;
    fill(0);
    return true;
  }

  void show(const std::string& state) const {
    if (run_.progress.is_due()) run_.progress.show(cat(format_bytes(bytes()), ": ", state));
  }

  // The number of iterations to run next, or 0 at the end. Under --duration the ranks must agree on the time
  // left, so batches are long enough for nearly all calls to run back to back.
  uint64_t next_batch(uint64_t done, Clock::time_point start) {
    if (!run_.seconds_each) return static_cast<uint64_t>(options_.iterations) - done;
    if (done == 0) return 1;
    double spent = seconds_since(start);
    comm_.allreduce(&spent, &spent, 1, ALLSUM_MAX);
    if (spent >= *run_.seconds_each) return 0;
    const double next = std::min({spent, (*run_.seconds_each - spent) / 2, 1.0});
    return 1 + static_cast<uint64_t>(next / spent * static_cast<double>(done));
  }

  DurationHistogram run_timed() {
    DurationHistogram times;
    const Clock::time_point first = Clock::now();
    while (const uint64_t batch = next_batch(times.count(), first)) {
      for (uint64_t i = 0; i < batch; ++i) {
        if (refill_if_due() || options_.blocking) comm_.barrier();
        const Clock::time_point start = Clock::now();
        iterate();
        times.add(seconds_since(start) / options_.calls_per_iteration);
        if (!run_.progress.is_due()) continue;
        const double done = run_.seconds_each ? seconds_since(first) / *run_.seconds_each
                                              : static_cast<double>(times.count()) / options_.iterations;
        show(cat(show_percent(std::min(done, 1.0)), " done, ", show_seconds(times.mean()), " each"));
      }
    }
    return times;
  }

  std::vector<Timing> timing_of_each_job(const DurationHistogram& times) {
    const Timing ours = {across_ranks(times.mean()), across_ranks(times.percentile(50)),
                         across_ranks(times.percentile(99)), times.count()};
    if (options_.jobs == 1) return {ours};
    std::vector<Timing> ranks(static_cast<size_t>(run_.all_ranks.world_size())), jobs;
    run_.all_ranks.allgather(reinterpret_cast<const uint8_t*>(&ours),
                             reinterpret_cast<uint8_t*>(ranks.data()), sizeof ours);
    for (size_t first = 0; first < ranks.size(); first += static_cast<size_t>(comm_.world_size()))
      jobs.push_back(ranks[first]);
    return jobs;
  }

  Measurement time_iterations() {
    run_.all_ranks.barrier();
    const std::vector<ReducerTraffic> before = run_.backend.traffic();
    const ThreadLoad cpu;
    const DurationHistogram times = run_timed();
    Measurement result;
    result.cpu_share = cpu.busiest_share();
    result.traffic = sum_traffic(run_.all_ranks, before, run_.backend.traffic());
    run_.all_ranks.allreduce(&result.cpu_share, &result.cpu_share, 1, ALLSUM_MAX);
    result.jobs = timing_of_each_job(times);

    double calls_a_second = 0;
    for (const Timing& job : result.jobs) {
      result.mean_seconds += job.mean_seconds / static_cast<double>(result.jobs.size());
      result.p50_seconds += job.p50_seconds / static_cast<double>(result.jobs.size());
      result.p99_seconds = std::max(result.p99_seconds, job.p99_seconds);
      result.iterations += job.iterations;
      calls_a_second += 1 / job.mean_seconds;
    }
    for (const ReducerTraffic& reducer : result.traffic)
      result.wire_bytes += static_cast<double>(reducer.sent);
    result.wire_bytes /= static_cast<double>(result.iterations * slots()) * comm_.world_size();
    result.pool_gbps = result.wire_bytes * 8e-9 * comm_.world_size() * calls_a_second;
    result.algbw = static_cast<double>(bytes()) / result.mean_seconds / 1e9;
    result.busbw = result.algbw * bus_factor(call_.kind, comm_.world_size());
    return result;
  }

  double across_ranks(double seconds) {
    if (options_.across_ranks) {
      comm_.allreduce(&seconds, &seconds, 1, *options_.across_ranks);
    } else {
      comm_.broadcast(&seconds, &seconds, 1, 0);
    }
    return seconds;
  }

  const Collective call_;
  const Mode mode_;
  const bool in_place_ = mode_ != Mode::kOutOfPlace;
  RunContext& run_;
  const BenchOptions& options_ = run_.options;
  Communicator& comm_ = run_.comm;
  const std::vector<Stretch> stretches_ = stretches_of(call_, run_);
  std::set<Wire> wires_;  // of the stretches. Each has a pattern, which is slow to make
  int safe_repeats_ = INT_MAX;
  int iterations_since_fill_ = 0;
};

}  // namespace

size_t memory_needed(const BenchOptions& options, std::span<const Collective> calls, int world_size) {
  size_t largest = 0;
  for (const Collective& call : calls) largest = std::max(largest, whole_bytes(call, world_size));
  return round_up_to_cache_line(largest) * static_cast<size_t>(options.calls_per_iteration) *
         (options.in_place_only ? 1 : 2);
}

ResultRow measure(const Collective& call, RunContext& run) {
  ResultRow row{call, whole_bytes(call, run.comm.world_size())};
  uint64_t sent = 0;
  for (const Stretch& stretch : stretches_of(call, run)) {
    if (stretch.wire != Wire::kExact) row.wire = stretch.wire;
    sent += proto::WireFormat{stretch.wire, call.dtype}.bytes_for(stretch.count);
  }
  if (row.wire != Wire::kExact) row.wire_share = static_cast<double>(sent) / static_cast<double>(row.bytes);
  if (!run.options.in_place_only) row.out_of_place = TimedCollective(call, Mode::kOutOfPlace, run).run();
  row.in_place = TimedCollective(call, Mode::kInPlace, run).run();
  if (run.options.replay) row.step = TimedCollective(call, Mode::kWithGaps, run).run();
  return row;
}

}  // namespace allsum::cli
