// One run as data: who calls what, what goes wrong, and what must come of it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/lib/core/settings.hpp"
#include "proto/chunk.hpp"
#include "proto/status.hpp"
#include "server/core/budget.hpp"
#include "tests/sim/network.hpp"

namespace allsum::sim {

struct CallSpec {
  proto::Call call;
  size_t offset = 0;  // where its values are in the tables of buffers.cpp
  bool in_place = false;
  Duration pause{};  // before it is posted
};

// One worker process.
struct WorkerSpec {
  client::CoreSettings settings;
  std::vector<CallSpec> steps;
  size_t calls_in_flight = 1;
  Time starts_at{};
  bool zero_copy = false;   // its sends are zero-copy where they may be
  bool aborts = false;      // after its last call, in place of closing
  size_t leaves_at = kAny;  // the first point from this step on
  bool is_judged = true;    // if not, its error may be any; its results must still be right
};

enum class Moment { kAtOnce, kRecovery, kClose, kAllStarted, kChange };

// Faults are injected in order. Each waits for its moment, then for its trigger, then for its delay.
struct Fault {
  enum Kind {
    kKill,
    kDrain,
    kFreeze,
    kReset,
    kPartition,
    kKillWorker,
    kFreezeWorker,
    kAbort,
    kChangeWeights,
    kGrow,
    kFlip
  };

  Kind kind = kReset;  // kReset and kFlip hit the connection on which the trigger fires
  size_t reducer = kAny;
  size_t worker = kAny;
  size_t direction = kAny;
  Layer layer = kControl;
  Duration length = kNever;

  Moment moment = Moment::kAtOnce;
  std::optional<ByteTrigger> trigger;
  Duration delay{};
};

// Which calls must return on every judged rank: those that did on the unjudged ones, or on any.
enum class Returns { kFreely, kAsOnCulprit, kAlike };

struct Expectation {
  proto::Status status = proto::Status::kOk;  // of every rank that does not finish its calls
  std::vector<std::string> words;             // in its error
  Duration within = kNever;                   // from the first fault to each rank's end
  Duration longest_pause = kNever;            // of a call
  std::optional<size_t> most_calls;           // that can return on any rank
  Returns returns = Returns::kFreely;
  Duration not_before = {};               // from the first fault to any error
  std::optional<uint16_t> culprit;        // a rank that every error must have among its ranks
  std::string warning;                    // words that rank 0 must warn with
  std::optional<size_t> reducers_in_use;  // when a rank closes
  bool blames_no_reducer = false;
  bool outlasts_closing = false;  // however many faults there are, a closing rank must wait them out
};

struct Scenario {
  uint64_t seed = 0;
  std::string_view family;
  std::vector<WorkerSpec> workers;
  std::vector<server::Limits> limits;  // for each reducer
  std::vector<Fault> faults;
  size_t colocated = 0;         // this many reducers are each on the host of the rank with their number
  size_t own_reducers = 0;      // the last this many are the ranks' own
  std::vector<Time> starts_at;  // for each reducer; empty if all run from the start
  size_t slow_reducer = kAny;
  size_t loss_odds = 0;       // one write in this many loses a packet on a lane; 0 for none
  bool drifts = false;        // each sum gets other low bytes, as if no two processors rounded alike
  size_t regroups_every = 0;  // steps; 0 if the job neither shrinks nor grows
  Expectation expected;

  const client::CoreSettings& settings() const { return workers[0].settings; }
  size_t pool_size() const { return limits.size(); }
  size_t dedicated() const { return pool_size() - own_reducers; }
  bool is_colocated(size_t reducer, size_t rank) const {
    return reducer < dedicated() ? reducer == rank && rank < colocated : reducer == dedicated() + rank;
  }
};

Scenario random_scenario(uint64_t seed);
Scenario limit_scenario(uint64_t seed);
// Two ranks, three calls and no fault.
Scenario small_scenario(size_t pool_size);

Scenario elastic_scenario(uint64_t seed);
// Both have a short job with one change: rank 0 is killed in mid-call, or a last worker joins.
Scenario small_shrink();
Scenario small_join();

}  // namespace allsum::sim
