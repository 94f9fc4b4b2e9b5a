#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/lib/core/control_io.hpp"
#include "client/lib/core/reducer_peer.hpp"
#include "client/lib/core/settings.hpp"

namespace allsum::client {

// Where a rank looks for reducers. A source is an entry of ALLSUM_SERVERS or a worker's own reducer, and has
// a slot for each address that its name stands for, or one free slot. Ranks need not agree on any of this:
// views name reducers by their ids.
class PoolDirectory {
 public:
  // `view` and `now` are the owner's.
  PoolDirectory(const CoreSettings& settings, CommCounters& counters, ControlIo& io, const proto::View& view,
                const Time& now);

  ReducerPeers& peers() { return peers_; }
  std::optional<size_t> slot_of(proto::ReducerId id) const;
  // How many are listed.
  size_t size() const { return size_; }

  void look_up_if_due();
  // With no addresses, `error` says why, and those from before are kept.
  void on_addresses(size_t source, std::vector<std::string> addresses, const std::string& error);
  // `relay` is the slot of the reducer that has passed them on.
  void add_own_reducers(const std::vector<proto::OwnReducer>& reducers, std::optional<size_t> relay = {});
  // Gives the slot the id of the reducer that has answered there. False if that is in use at another slot.
  bool bind(size_t reducer, proto::ReducerId id);
  // To be called when a reducer has gone into use or out of it.
  void update_listing();

  // ---- While the job starts ----

  // The reducers to start with, once there is no more reason to wait. `waited` is the time since all ranks
  // met.
  std::vector<proto::ReducerId> first_reducers(Duration waited) const;
  // Whether an entry that is not in use has yet to answer, and so may be another address of one that is.
  bool expects_an_answer(Duration waited) const;
  // A slot of each entry of ALLSUM_SERVERS that has led to no reducer in use.
  std::vector<size_t> unused_entries() const;
  bool is_job_refused() const;

 private:
  struct Source {
    std::string name;
    std::string secret;
    std::vector<size_t> slots;
    std::optional<Time> looked_up_at;
    bool is_looking_up = false;
  };

  void add_source(const std::string& name, const std::string& secret);
  // A free one of the source's, or else a new one, unless there are too many.
  std::optional<size_t> free_slot(size_t source);
  void reset_slot(size_t slot, size_t source);
  bool any_slot(const Source& source, const auto& holds) const;
  Duration pool_wait() const;
  bool is_awaited(const Source& source) const;

  const CoreSettings& settings_;
  CommCounters& counters_;
  ControlIo& io_;
  const proto::View& view_;
  const Time& now_;
  std::vector<Source> sources_;  // ALLSUM_SERVERS comes first
  ReducerPeers peers_;
  size_t size_ = 0;
};

}  // namespace allsum::client
