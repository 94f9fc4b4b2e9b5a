#include "client/lib/core/pool_directory.hpp"

#include <algorithm>
#include <functional>

#include "common/base/text.hpp"
#include "proto/limits.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;

// An answer may be as old again, so a new address is found within twice this.
constexpr Duration kLookupInterval = 8s;
// While a name leads to no reducer, since that may come back at another address.
constexpr Duration kLookupRetry = 400ms;
// Once all ranks have met, a job waits only briefly for the rest of a pool that may be starting too.
constexpr Duration kPoolWait = 2s;
// A later generation's pool was running, so what has not answered by then has gone with a lost host.
constexpr Duration kPoolWaitAfterChange = 200ms;
// Own reducers listen before their ranks join, so one that has not answered by then is probably out of reach.
constexpr Duration kOwnReducerWait = 300ms;

bool is_ready(const ReducerPeer& peer) { return peer.has_all_ranks() || peer.is_duplicate; }

}  // namespace

PoolDirectory::PoolDirectory(const CoreSettings& settings, CommCounters& counters, ControlIo& io,
                             const proto::View& view, const Time& now)
    : settings_(settings), counters_(counters), io_(io), view_(view), now_(now) {
  for (const std::string& name : settings.reducers) add_source(name, "");
  add_own_reducers(settings.own_reducers);
}

bool PoolDirectory::any_slot(const Source& source, const auto& holds) const {
  return std::ranges::any_of(source.slots, [&](size_t slot) { return std::invoke(holds, peers_[slot]); });
}

std::optional<size_t> PoolDirectory::slot_of(proto::ReducerId id) const {
  const auto found = std::ranges::find(peers_, id, &ReducerPeer::id);
  return id != 0 && found != peers_.end() ? std::optional<size_t>(found - peers_.begin()) : std::nullopt;
}

void PoolDirectory::add_source(const std::string& name, const std::string& secret) {
  sources_.push_back({name, secret});
  if (!free_slot(sources_.size() - 1)) sources_.pop_back();
}

void PoolDirectory::add_own_reducers(const std::vector<proto::OwnReducer>& reducers,
                                     std::optional<size_t> relay) {
  const std::string via = relay ? without_port(peers_[*relay].address) : "";
  for (const proto::OwnReducer& own : reducers) {
    const std::string name = cat(own.host.empty() ? via : printable(own.host), ":", own.port);
    const auto is_same = [&](const Source& source) {
      return source.secret == own.secret && source.name == name;
    };
    if (!own.secret.empty() && sources_.size() < settings_.reducers.size() + settings_.most_own_reducers &&
        std::ranges::none_of(sources_, is_same)) {
      add_source(name, own.secret);
    }
  }
  update_listing();
}

std::optional<size_t> PoolDirectory::free_slot(size_t source) {
  std::vector<size_t>& slots = sources_[source].slots;
  const auto free = std::ranges::find_if(slots, [this](size_t slot) { return peers_[slot].address.empty(); });
  if (free != slots.end()) return *free;
  if (peers_.size() == proto::kMaxReducers) return std::nullopt;
  slots.push_back(peers_.size());
  peers_.emplace_back();
  reset_slot(slots.back(), source);
  return slots.back();
}

void PoolDirectory::reset_slot(size_t slot, size_t source) {
  peers_[slot] = {.source = source,
                  .name = sources_[source].name,
                  .secret = sources_[source].secret,
                  .counters = &counters_.of_slot(slot),
                  .history = {.has_been_out = peers_[slot].history.has_been_out}};
}

void PoolDirectory::look_up_if_due() {
  for (size_t index = 0; index < sources_.size(); ++index) {
    Source& source = sources_[index];
    const bool leads_somewhere = any_slot(source, [](const ReducerPeer& peer) {
      return peer.is_up() || peer.is_duplicate || peer.has_refused;
    });
    const Duration interval = leads_somewhere || !source.secret.empty() ? kLookupInterval : kLookupRetry;
    if (source.is_looking_up || (source.looked_up_at && now_ - *source.looked_up_at < interval)) continue;
    source.is_looking_up = true;
    io_.look_up(index, source.name, source.looked_up_at ? interval : kLookupRetry);
  }
}

void PoolDirectory::on_addresses(size_t source, std::vector<std::string> addresses,
                                 const std::string& error) {
  sources_[source].is_looking_up = false;
  sources_[source].looked_up_at = now_;
  std::ranges::sort(addresses);
  for (const size_t slot : sources_[source].slots) {
    ReducerPeer& peer = peers_[slot];
    if (addresses.empty() && peer.address.empty()) peer.last_error = error;
    // A reducer that still answers stays, whatever has become of its name.
    if (addresses.empty() || peer.address.empty() || std::ranges::binary_search(addresses, peer.address) ||
        peer.is_up() || view_.uses(peer.id)) {
      continue;
    }
    io_.hang_up(slot);
    io_.close_parked(slot);
    reset_slot(slot, source);
  }
  for (const std::string& address : addresses) {
    if (any_slot(sources_[source], [&](const ReducerPeer& peer) { return peer.address == address; }))
      continue;
    if (const std::optional<size_t> slot = free_slot(source)) peers_[*slot].address = address;
  }
  update_listing();
}

bool PoolDirectory::bind(size_t reducer, proto::ReducerId id) {
  size_t holder = reducer;
  if (const std::optional<size_t> other = slot_of(id); other && *other != reducer) {
    if (peers_[*other].is_up() || view_.uses(id)) holder = *other;
    ReducerPeer& duplicate = peers_[holder == reducer ? *other : reducer];
    duplicate.id = 0;
    duplicate.is_duplicate = true;
  }
  peers_[holder].id = id;
  peers_[holder].is_duplicate = false;
  update_listing();
  return holder == reducer;
}

// Users see the reducers that have answered, and one stand-in for an entry at which none has. So `localhost`
// counts once, though it may have an address of each family. An own reducer shows only once it has been used.
void PoolDirectory::update_listing() {
  std::vector<CommCounters::Listed> listing;
  for (const Source& source : sources_) {
    std::vector<ReducerPeer*> listed;
    for (const size_t slot : source.slots) {
      ReducerPeer& peer = peers_[slot];
      peer.is_listed = false;
      if (peer.id != 0 && (!peer.is_own() || peer.has_been_used)) listed.push_back(&peer);
    }
    if (listed.empty() && source.secret.empty() && !any_slot(source, &ReducerPeer::is_duplicate))
      listed.push_back(&peers_[source.slots[0]]);
    std::ranges::sort(listed, {}, &ReducerPeer::address);
    for (ReducerPeer* peer : listed) {
      peer->is_listed = true;
      peer->name = listed.size() == 1 ? source.name : peer->address;
      listing.push_back({peer->name.c_str(), peer->id, peer->counters});
    }
  }
  size_ = listing.size();
  counters_.set_listing(std::move(listing));
}

// An address that fails is not waited for if another of the same name works.
bool PoolDirectory::is_awaited(const Source& source) const {
  const bool has_answered = any_slot(source, is_ready) || any_slot(source, &ReducerPeer::has_refused);
  return !has_answered || any_slot(source, [](const ReducerPeer& peer) {
    return !peer.address.empty() && !is_ready(peer) && !peer.has_failed;
  });
}

Duration PoolDirectory::pool_wait() const {
  return std::min({settings_.generation > 0 ? kPoolWaitAfterChange : kPoolWait, settings_.silence,
                   settings_.join_timeout / 4});
}

// The wait is brief, since the other ranks have begun to open their lanes.
bool PoolDirectory::expects_an_answer(Duration waited) const {
  const auto is_on_its_way = [](const ReducerPeer& peer) {
    return !peer.address.empty() && peer.id == 0 && !peer.has_failed;
  };
  return waited < pool_wait() / 4 && std::ranges::any_of(
                                         unused_entries(),
                                         [&](size_t slot) {
                                           const Source& source = sources_[peers_[slot].source];
                                           return source.is_looking_up || any_slot(source, is_on_its_way);
                                         });
}

std::vector<proto::ReducerId> PoolDirectory::first_reducers(Duration waited) const {
  std::vector<proto::ReducerId> ids;
  bool has_dedicated = false;
  for (const ReducerPeer& peer : peers_) {
    if (!peer.has_all_ranks()) continue;
    ids.push_back(peer.id);
    has_dedicated = has_dedicated || !peer.is_own();
  }
  const Duration limit = pool_wait();
  for (const Source& source : sources_) {
    const bool is_extra = has_dedicated && !source.secret.empty();
    const auto is_same_and_ready = [&](const Source& other) {
      return other.secret == source.secret && any_slot(other, is_ready);
    };
    if (waited > (is_extra ? std::min(limit, kOwnReducerWait) : limit) || !is_awaited(source)) continue;
    // An own reducer may be given by each address of its host.
    if (source.secret.empty() || std::ranges::none_of(sources_, is_same_and_ready)) return {};
  }
  return ids;
}

std::vector<size_t> PoolDirectory::unused_entries() const {
  std::vector<size_t> slots;
  for (const Source& source : sources_) {
    const auto has_served = [](const ReducerPeer& peer) { return peer.has_been_used || peer.is_duplicate; };
    if (!source.secret.empty() || any_slot(source, has_served)) continue;
    const auto telling = [this](size_t slot) {
      return std::pair(peers_[slot].has_refused, peers_[slot].is_listed);
    };
    slots.push_back(std::ranges::max(source.slots, {}, telling));
  }
  return slots;
}

// This host's own reducer never refuses this rank, so a refusal by any other own one must do.
bool PoolDirectory::is_job_refused() const {
  bool has_own = false;
  bool has_own_refused = false;
  for (const Source& source : sources_) {
    const bool has_refused = any_slot(source, &ReducerPeer::has_refused);
    const auto may_accept = [](const ReducerPeer& peer) { return !peer.address.empty() && !peer.has_failed; };
    if (source.secret.empty() &&
        (any_slot(source, may_accept) || !(has_refused || any_slot(source, &ReducerPeer::is_duplicate))))
      return false;
    has_own = has_own || !source.secret.empty();
    has_own_refused = has_own_refused || (!source.secret.empty() && has_refused);
  }
  return !has_own || has_own_refused;
}

}  // namespace allsum::client
