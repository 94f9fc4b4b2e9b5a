#pragma once

#include <string>

#include "client/lib/core/control_io.hpp"
#include "client/lib/core/reducer_peer.hpp"
#include "client/lib/core/settings.hpp"

namespace allsum::client {

// A rank's control connections, and its policy towards a reducer that fails: when to dial it again, how many
// bad checksums to tolerate, and how long it is on probation before it may rejoin. It knows nothing of views.
class PoolConnections {
 public:
  enum class Disposal { kClose, kPark };  // see ControlIo::park

  // `now` is the owner's clock.
  PoolConnections(const CoreSettings& settings, ReducerPeers& peers, ControlIo& io, const Time& now)
      : settings_(settings), peers_(peers), io_(io), now_(now) {}

  void dial_if_due(size_t reducer);
  // Sends the Join.
  void on_connected(size_t reducer, bool colocated, uint64_t job_incarnation);
  // Hangs up, and looks again much later whether the address still leads to a reducer that has another slot.
  void on_duplicate(size_t reducer);
  // A report shows that the connection works in both directions.
  void on_report(size_t reducer);
  // Both give up the connection or the dial, and schedule the next.
  void drop(size_t reducer, const std::string& why, Disposal disposal);
  void drop_refused(size_t reducer, const std::string& why, Disposal disposal);
  // Warns of a bad checksum. False if there have been too many to keep the reducer in use.
  bool tolerate_damage(size_t reducer, const std::string& what);

  // The reducer's toggles have changed. `went_out` says that it was in use before, and is not now.
  void on_toggled(size_t reducer, bool went_out);
  bool is_on_probation(size_t reducer, bool is_any_in_use) const;

 private:
  using FailureHistory = ReducerPeer::FailureHistory;

  const CoreSettings& settings_;
  ReducerPeers& peers_;
  ControlIo& io_;
  const Time& now_;
};

}  // namespace allsum::client
