// The striper against simulated flows, with two messages of 1 MiB in flight as in NCCL's ring.
#include "client/nccl/fast_socket/striper.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "client/nccl/fast_socket/flow_share.hpp"
#include "tests/support/catch.hpp"

namespace allsum::nccl {
namespace {

constexpr size_t kMessage = 1 << 20;

Clock::time_point at(double seconds) {
  return Clock::time_point(std::chrono::duration_cast<Clock::duration>(Seconds(seconds)));
}

class SimulatedFlows {
 public:
  // Like a rate limiter, an idle flow saves up for `burst` bytes that then pass at once.
  explicit SimulatedFlows(size_t count, double burst = 0)
      : striper_(count), burst_(burst), due_(count), paid_until_(count) {}

  void pause(double seconds) {
    advance_to(std::ranges::max(finishes_));
    finishes_.clear();
    now_ += seconds;
  }

  // The part of the flows' total rate that `messages` more reach.
  double run(const std::vector<double>& rates, size_t messages) {
    const double start = now_;
    for (size_t i = 0; i < messages; ++i) {
      if (finishes_.size() == 2) {
        advance_to(finishes_.front());
        finishes_.pop_front();
      }
      const Striper::Shares shares = striper_.split(kMessage, at(now_));
      striper_.assign(shares, at(now_));
      double& finish = finishes_.emplace_back(now_);
      for (size_t flow = 0; flow < rates.size(); ++flow) {
        if (shares[flow] == 0) continue;
        double& paid = paid_until_[flow];
        paid = std::max(paid, now_ - burst_ / rates[flow]) + static_cast<double>(shares[flow]) / rates[flow];
        finish = std::max(finish, due_[flow].emplace_back(std::max(paid, now_)));
      }
    }
    return static_cast<double>(messages * kMessage) / (now_ - start) /
           std::accumulate(rates.begin(), rates.end(), 0.0);
  }

 private:
  void advance_to(double time) {
    now_ = std::max(now_, time);
    for (size_t flow = 0; flow < due_.size(); ++flow) {
      for (auto& due = due_[flow]; !due.empty() && due.front() <= now_; due.pop_front()) {
        striper_.delivered(flow, 1, at(due.front()));
      }
    }
  }

  Striper striper_;
  double burst_;
  std::vector<std::deque<double>> due_;
  std::vector<double> paid_until_;
  std::deque<double> finishes_;
  double now_ = 0;
};

TEST_CASE("the striper follows flows whose rates change") {
  const double r = GENERATE(1e7, 3e9);
  SimulatedFlows flows(4);
  for (const std::vector<double>& rates : std::vector<std::vector<double>>{
           {r, r, r, r}, {r / 4, r, r, r}, {r, r, r / 4, r / 2}, {r, r / 100, r, r}, {r, r, r, r}}) {
    CAPTURE(rates);
    flows.run(rates, 300);
    CHECK(flows.run(rates, 200) > 0.95);
  }
}

TEST_CASE("a slow flow's burst after a pause is not taken for its rate") {
  const double r = GENERATE(1e7, 3e9);
  SimulatedFlows flows(4, GENERATE(64e3, 128e3, 512e3));
  const std::vector<double> rates = {r / 4, r, r, r};
  flows.run(rates, 100);
  for (int call = 0; call < 10; ++call) {
    flows.pause(0.5);
    CHECK(flows.run(rates, 64) > 0.95);
  }
}

TEST_CASE("a stalled flow gets no more") {
  Striper striper(2);
  striper.assign(striper.split(kMessage, at(0)), at(0));
  striper.delivered(1, 1, at(0.001));
  CHECK(striper.split(kMessage, at(0.1))[0] == 0);
}

TEST_CASE("shares always add up, and cut no line of LL128 in two") {
  std::mt19937 random(1);
  for (size_t flows = 1; flows <= kMaxDataSockets; ++flows) {
    Striper striper(flows);
    std::vector<size_t> pending(flows);
    double now = 0;
    for (int i = 0; i < 200; ++i) {
      const size_t bytes = 1 + (random() % (flows * kMessage) >> random() % 16);
      now += 1e-9 * static_cast<double>(random() >> random() % 32);
      const Striper::Shares shares = striper.split(bytes, at(now));
      REQUIRE(std::accumulate(shares.begin(), shares.begin() + static_cast<int>(flows), size_t{0}) == bytes);
      striper.assign(shares, at(now));
      size_t offset = 0;
      for (size_t flow = 0; flow < flows; ++flow) {
        if (shares[flow] != 0) REQUIRE(std::exchange(offset, offset + shares[flow]) % 128 == 0);
        pending[flow] += shares[flow] != 0 ? 1 : 0;
        if (pending[flow] != 0 && random() % 2 == 0)
          striper.delivered(flow, std::exchange(pending[flow], 0), at(now));
      }
    }
  }
}

TEST_CASE("connections that send to one host at once share eight flows") {
  std::deque<nccl::FlowShare> channels;
  nccl::FlowShare other_host("b");
  other_host.begin_message();
  std::vector<size_t> flows;
  for (int i = 0; i < 9; ++i) {
    channels.emplace_back("a").begin_message();
    flows.push_back(channels.front().of(4));
  }
  CHECK(flows == std::vector<size_t>{4, 4, 2, 2, 1, 1, 1, 1, 1});
  CHECK(other_host.of(4) == 4);
  while (channels.size() > 3) channels.pop_back();
  channels.back().end_message();
  CHECK(channels.front().of(4) == 4);
  CHECK(nccl::Striper(4).split(1 << 20, {}, 2) == nccl::Striper::Shares{1 << 19, 1 << 19});
}

}  // namespace
}  // namespace allsum::nccl
