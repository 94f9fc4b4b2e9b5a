#include "client/lib/measure.hpp"

#include <vector>

#include "client/lib/runtime/call_arguments.hpp"
#include "common/base/rate_probe.hpp"
#include "common/net/clock.hpp"

namespace allsum::client {
namespace {

// A pool that reaches this part of the link's rate needs no help.
constexpr double kFullRate = 0.9;
// Beside own reducers, a pool's flows compete for the workers' links. Giving it too much costs a fifth of the
// rate, and too little only a few percent.
constexpr double kPoolLoad = 2.0 / 3;
// Of the rate with own reducers over that without: enough to be no accident, and enough to need no second
// look.
constexpr double kLeastGain = 1.1;
constexpr double kClearGain = 2;
// For one piece. A measurement is made before the work, and must not hold that up for a whole timeout.
constexpr Duration kLongestWait = std::chrono::seconds(60);

class Probe {
 public:
  struct Failed {};

  Probe(Group& group, size_t in_flight) : group_(group), count_(in_flight / kProbePieces / sizeof(float)) {}

  Seconds time_round(size_t bytes) {
    const Time start = net::now();
    uint64_t ticket = 0;
    for (size_t number = 0, left = bytes / sizeof(float); left > 0;
         ++number, left -= std::min(left, count_)) {
      if (number >= kProbePieces) wait(ticket + 1 - kProbePieces);
      ticket = post(in_.data(), &out_[number % kProbePieces * count_], std::min(left, count_), ALLSUM_FLOAT32,
                    ALLSUM_SUM);
    }
    wait(ticket);
    return Seconds(largest(Seconds(net::now() - start).count()));
  }

  // A new balance starts a number of chunks ahead. Calls of one element get there soonest.
  void set_pool_share(double share) {
    constexpr size_t kMostCalls = 8192;
    group_.set_pool_share(share);
    for (size_t calls = 32; calls <= kMostCalls && largest(group_.has_pool_share() ? 0 : 1) != 0;
         calls *= 2) {
      for (size_t i = 0; i < calls; ++i) post(in_.data(), &out_[i], 1, ALLSUM_FLOAT32, ALLSUM_SUM);
    }
    largest(0);
  }

 private:
  uint64_t post(const void* in, void* out, size_t count, allsum_dtype dtype, allsum_op op) {
    const CallArguments arguments{
        proto::Kind::kAllReduce, in, out, count, dtype, allsum_op_on_wire(op, ALLSUM_ON_EXACT)};
    const uint64_t ticket = group_.post(to_call(arguments, group_.settings()), in, out);
    if (ticket == 0) throw Failed();
    return ticket;
  }

  // Of all ranks' values. It also waits for the calls before it.
  double largest(double value) {
    shared_ = value;
    wait(post(&shared_, &shared_, 1, ALLSUM_FLOAT64, ALLSUM_MAX));
    return shared_;
  }

  void wait(uint64_t ticket) const {
    if (group_.outcomes().wait(ticket, kLongestWait) != proto::Status::kOk) throw Failed();
  }

  Group& group_;
  size_t count_;                                           // of one call
  std::vector<float> in_ = std::vector<float>(count_, 1);  // not zeros, which would stay off the wire
  std::vector<float> out_ = std::vector<float>(kProbePieces * count_);
  double shared_ = 0;
};

}  // namespace

std::optional<double> measure(Group& group, double link_rate, size_t in_flight, Seconds least) {
  Probe probe(group, in_flight);
  const auto rate_with = [&](double pool_share) {
    probe.set_pool_share(pool_share);
    return probe_rate(least, [&](size_t bytes) { return probe.time_round(bytes); });
  };
  try {
    // Alone, the pool shows what it carries. The workers' own reducers then make up for the rest.
    const double alone = rate_with(1);
    if (alone >= kFullRate * link_rate) return alone;
    const double helped = rate_with(kPoolLoad * alone / link_rate);
    if (helped >= kClearGain * alone) return helped;
    // The first rounds had cold connections, which must not count against the pool.
    const double warm = std::max(alone, rate_with(1));
    if (helped < kLeastGain * warm) return warm;
    probe.set_pool_share(kPoolLoad * warm / link_rate);
    return helped;
  } catch (const Probe::Failed&) {
    group.abort();
    return std::nullopt;
  } catch (...) {
    group.abort();  // calls in flight use the probe's buffers
    throw;
  }
}

}  // namespace allsum::client
