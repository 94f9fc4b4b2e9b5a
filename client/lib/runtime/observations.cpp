#include "client/lib/runtime/observations.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "client/lib/core/call_meter.hpp"
#include "common/base/random.hpp"
#include "common/config/per_process.hpp"
#include "common/host/run_socket.hpp"
#include "common/net/clock.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;

// In the recent usage, what happened this long ago counts about a third.
constexpr Seconds kRecent = 15s;

struct Ledger {
  void add(const proto::Usage& usage) {
    const Time now = net::now();
    seen.recent.add(usage, std::exp((std::exchange(aged_at, now) - now) / kRecent));
    total.add(usage);
  }

  proto::Observations seen{.process = random_id()};
  proto::Usage total;
  Time aged_at{};
  Time held_up_until{};
  int groups_in_calls = 0;
};

constinit config::PerProcess<Ledger> ledger;

}  // namespace

void note_usage(const proto::Usage& usage) { ledger.lock()->add(usage); }

void note_held_up(Time from, Time until) {
  const auto own = ledger.lock();
  const Duration wait = until - std::max(from, std::exchange(own->held_up_until, until));
  if (wait > 0s) own->seen.held_up_us += wait / 1us;
  if (wait > kLongestLeadIn) own->add({.late_us = static_cast<uint64_t>((wait - kLongestLeadIn) / 1us)});
}

void note_non_finite(const proto::NonFiniteEvent& event, bool with_all_of_its_host) {
  const auto own = ledger.lock();
  if (own->seen.first_non_finite.call == 0) own->seen.first_non_finite = event;
  if (!with_all_of_its_host) own->seen.latest_non_finite = event;
}

void count_calls_on_host(int change) {
  const auto own = ledger.lock();
  own->groups_in_calls += change;
  own->seen.has_call_on_host = own->groups_in_calls > 0;
}

proto::Observations observations() { return ledger.lock()->seen; }

void report_usage(const std::string& run_socket) {
  const Ledger copy = *ledger.lock();
  if (copy.total.bytes + copy.total.late_us > 0)
    host::report_usage(run_socket, copy.seen.process, copy.total);
}

}  // namespace allsum::client
