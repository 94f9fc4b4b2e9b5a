#include "client/lib/generations.hpp"

#include <future>
#include <thread>

#include "client/lib/runtime/log.hpp"
#include "common/base/random.hpp"
#include "common/net/clock.hpp"
#include "common/net/thread.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;
using proto::Failure;
using proto::Status;

// How soon a wait for one thing notices another.
constexpr Duration kLookInterval = 10ms;
// A joiner gives up after this many attempts that no lost rank explains, since each holds the job up.
constexpr int kMostBarrenAttempts = 2;

// Starting blocks, so it gets a thread while the caller watches the last generation.
class StartingGeneration final : public NextGeneration {
 public:
  explicit StartingGeneration(RuntimeSettings settings) : settings_(std::move(settings)) {}
  ~StartingGeneration() override { abandon(false); }

  void form(const Seat& seat) override {
    RuntimeSettings settings = settings_;
    settings.rank_incarnation = random_id();
    seat.apply_to(settings);
    comm_ = std::make_unique<allsum_comm>(std::move(settings));
    const auto start = std::make_shared<std::packaged_task<bool()>>([this] { return comm_->start(); });
    has_started_ = start->get_future();
    thread_ = net::start_thread("allsum-start", [start] { (*start)(); });
  }

  Failure outcome() override {
    if (has_started_.wait_for(kLookInterval) != std::future_status::ready) return {Status::kInProgress};
    return has_started_.get() ? Failure() : comm_->outcomes().failure();
  }

  Council& council() override { return comm_->council(); }

  void abandon(bool goes_on) override {
    if (!comm_) return;
    comm_->roster().set_goes_on(goes_on);
    comm_->interrupt_start();
    if (thread_.joinable()) thread_.join();
    comm_.reset();
  }

  std::unique_ptr<allsum_comm> release(const Change& change) {
    thread_.join();
    comm_->change = change;
    const RuntimeSettings& settings = comm_->settings();
    log(settings, LogLevel::kInfo,
        cat("generation ", settings.generation, " has started with ", settings.world_size,
            " ranks, of which ", change.joined, " are new"),
        settings.logs_info);
    return std::move(comm_);
  }

 private:
  RuntimeSettings settings_;
  std::unique_ptr<allsum_comm> comm_;
  std::shared_future<bool> has_started_;
  std::thread thread_;
};

// Gives kOk once `invitation` is set.
Failure wait_for_invitation(const RuntimeSettings& settings, Time deadline, proto::Invitation& invitation) {
  RuntimeSettings waiting = settings;
  waiting.combines = false;
  allsum_comm party(std::move(waiting));
  if (!party.start()) return party.outcomes().failure();
  // A rank of the party that has its invitation leaves, and this one may hear of that first.
  for (std::optional<Time> failed_at; !party.roster().invitation();
       std::this_thread::sleep_for(kLookInterval)) {
    if (!failed_at && party.outcomes().has_failed()) failed_at = net::now();
    if (failed_at && (party.roster().ending() || net::now() - *failed_at > settings.silence) &&
        !party.roster().invitation())
      return party.outcomes().failure();
    if (net::now() < deadline) continue;
    party.close();
    return {Status::kTimedOut,
            cat("no job named ", quote(settings.open_as), " took this process in within ",
                format_seconds(settings.join_timeout),
                "; check that one runs on this pool, and that it calls allsum_comm_regroup")};
  }
  invitation = party.roster().invitation().value();
  party.close();
  return {};
}

}  // namespace

Successor regroup(allsum_comm& comm, Ballot::Wish wish) {
  const Outcomes& calls = comm.outcomes();
  // A failed call that nobody has waited for must not pass unseen. The caller can still shrink.
  if (calls.wait(calls.posted_calls(), std::nullopt) != Status::kOk && wish == Ballot::kStay)
    return {nullptr, calls.failure()};
  if (const std::optional<Failure> ending = comm.council().ending()) return {nullptr, *ending};
  StartingGeneration next(comm.settings());
  std::optional<Regrouping::Result> result;
  try {
    Regrouping regrouping(comm.settings(), comm.council(), wish == Ballot::kShrink ? nullptr : &comm.door(),
                          next, wish, calls.finished_calls(), random_id());
    while (!(result = regrouping.advance())) {
      if (Council* council = regrouping.awaited()) council->wait(kLookInterval);
    }
    if (result == Regrouping::Result::kUnchanged) return {};
    if (result == Regrouping::Result::kFailed) {
      comm.abort();
      return {nullptr, regrouping.failure()};
    }
    comm.close();
    return {result == Regrouping::Result::kMoved ? next.release(regrouping.change()) : nullptr, {}};
  } catch (const std::exception&) {
    comm.abort();  // or the others would wait for this rank's next ballot
    throw;
  }
}

Successor join(RuntimeSettings settings) {
  const Time deadline = net::now() + settings.join_timeout;
  for (int barren_attempts = 0;; settings.rank_incarnation = random_id()) {
    proto::Invitation invitation;
    if (Failure failure = wait_for_invitation(settings, deadline, invitation); failure.status != Status::kOk)
      return {nullptr, failure};
    StartingGeneration next(settings);
    Joining joining(invitation, settings.rank, next);
    std::optional<Failure> outcome;
    while (!(outcome = joining.advance())) {
      if (joining.waits_for_round()) next.council().wait(kLookInterval);
    }
    if (outcome->status == Status::kOk) return {next.release(joining.change()), {}};
    outcome->ranks.clear();  // they are those of a generation that this process does not know
    if (outcome->status == Status::kMismatch || net::now() > deadline ||
        (outcome->status != Status::kPeerLost && ++barren_attempts == kMostBarrenAttempts))
      return {nullptr, *outcome};
  }
}

}  // namespace allsum::client
