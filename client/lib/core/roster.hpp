#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "client/lib/core/call_queue.hpp"

namespace allsum::client {

// What Membership and the other threads tell each other about who is in the job, and who wants to be.
class Roster {
 public:
  // Ranks that another thread has found to be gone.
  struct Loss {
    proto::Failure cause;
    bool have_ended = false;
  };

  Roster(const CallQueue& call_queue, std::vector<uint64_t> invited)
      : call_queue_(call_queue), invited_(std::move(invited)) {}

  // ---- For any thread ----

  void report(Loss loss) { push(losses_, std::move(loss)); }
  void invite(proto::Invitation invitation) {
    push(invited_, invitation.joiner);
    push(to_invite_, std::move(invitation));
  }
  // Whether this rank may live on in another generation once it has left this one. If so, it still counts
  // against the quorum of those that stay.
  void set_goes_on(bool goes_on) { goes_on_ = goes_on; }
  bool goes_on() const { return goes_on_; }
  proto::Ranks departed() const { return read(departed_); }
  // A party answers one invitation only, and reducers may go on listing it for a moment after that.
  std::vector<proto::Joiner> joiners() const {
    std::vector<proto::Joiner> parties = read(joiners_);
    for (const uint64_t id : read(invited_))
      std::erase_if(parties, [id](const proto::Joiner& party) { return party.id == id; });
    return parties;
  }
  // For a party that waits to join.
  std::optional<proto::Invitation> invitation() const { return read(invitation_); }
  // Why this rank has left the job. A lost rank fails its calls long before that.
  std::optional<proto::Failure> ending() const { return read(ending_); }

  // ---- For Membership ----

  std::vector<Loss> take_losses() { return replace(losses_, {}); }
  std::vector<proto::Invitation> take_invitations() { return replace(to_invite_, {}); }
  void set_departed(const proto::Ranks& ranks) { replace(departed_, ranks); }
  void set_joiners(const std::vector<proto::Joiner>& joiners) { replace(joiners_, joiners); }
  void set_invitation(const proto::Invitation& invitation) { replace(invitation_, {invitation}); }
  void set_ending(const proto::Failure& why) { replace(ending_, {why}); }

 private:
  template <class Value>
  Value read(const Value& field) const {
    const std::lock_guard lock(mutex_);
    return field;
  }
  template <class Value>
  Value replace(Value& field, Value value) {
    const std::lock_guard lock(mutex_);
    return std::exchange(field, std::move(value));
  }
  template <class Request>
  void push(std::vector<Request>& requests, Request request) {
    std::unique_lock lock(mutex_);
    requests.push_back(std::move(request));
    lock.unlock();
    call_queue_.wake_control();
  }

  const CallQueue& call_queue_;
  std::atomic<bool> goes_on_ = false;
  mutable std::mutex mutex_;
  std::vector<Loss> losses_;
  std::vector<uint64_t> invited_;
  std::vector<proto::Invitation> to_invite_;
  proto::Ranks departed_;
  std::vector<proto::Joiner> joiners_;
  std::optional<proto::Invitation> invitation_;
  std::optional<proto::Failure> ending_;
};

}  // namespace allsum::client
