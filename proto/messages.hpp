// Everything on the wire but chunks. docs/protocol.md says when each is sent. A struct may gain fields at
// its end, whose defaults then stand for what an older peer means. A new message goes at the end of
// `Message`, since its place there is its number.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "common/base/time.hpp"
#include "proto/status.hpp"
#include "proto/usage.hpp"
#include "proto/view.hpp"
#include "proto/wire.hpp"

namespace allsum::proto {

inline constexpr uint32_t kMagic = 0x4d555341;  // "ASUM"
inline constexpr uint16_t kVersion = 2;

// Feature bits. A side ignores those that it does not know.
inline constexpr uint64_t kHasToken = 1;
inline constexpr uint64_t kEncrypts = 2;

inline constexpr uint64_t kNoChunk = UINT64_MAX;

using Bytes32 = std::array<uint8_t, 32>;

// ---- The handshake that starts every connection ----

struct Open {
  uint32_t magic = kMagic;
  uint16_t oldest_version = kVersion;
  uint16_t newest_version = kVersion;
  uint64_t features = 0;
  Bytes32 nonce{};
  bool is_verified = true;  // not on the wire: the reader found a right checksum
  static auto fields(auto& m) {
    return std::tie(m.magic, m.oldest_version, m.newest_version, m.features, m.nonce);
  }
};

struct Challenge {
  uint16_t version = kVersion;
  uint64_t features = 0;
  Bytes32 nonce{};
  ReducerId reducer = 0;
  static auto fields(auto& m) { return std::tie(m.version, m.features, m.nonce, m.reducer); }
};

// The worker sends its proof first, and the reducer answers with its own.
struct Proof {
  Bytes32 mac{};
  static auto fields(auto& m) { return std::tie(m.mac); }
};

// The reducer's last message on a connection, at any stage.
struct Refusal {
  Status status = Status::kRefused;
  std::string reason;
  bool is_damage = false;  // the cause is a bad checksum, and the worker should dial again
  Ranks ranks;             // with kMismatch, those whose Joins conflict
  static auto fields(auto& m) { return std::tie(m.status, m.reason, m.is_damage, m.ranks); }
};

// ---- From a worker ----

// Makes this connection one of a session's lanes. Only chunks follow.
struct Attach {
  uint64_t session = 0;
  uint16_t lane = 0;
  uint16_t rank = 0;
  static auto fields(auto& m) { return std::tie(m.session, m.lane, m.rank); }
};

// Where a worker's host runs a reducer of its own.
struct OwnReducer {
  std::string host;  // as in an address; empty for the sender's own
  uint16_t port = 0;
  std::string secret;  // its token is this, followed by the pool's; empty if there is no such reducer
  bool operator==(const OwnReducer&) const = default;
  static auto fields(auto& m) { return std::tie(m.host, m.port, m.secret); }
};

// Makes this connection a rank's control connection.
struct Join {
  std::string job;
  uint64_t rank_incarnation = 0;  // random for each communicator, never 0
  uint64_t job_incarnation = 0;   // the digest of all ranks' `rank_incarnation`; 0 until the job has started
  uint16_t rank = 0;
  uint16_t world_size = 0;
  uint32_t chunk_bytes = 0;
  uint32_t window = 0;  // the most that a view's may be, in chunks
  Wire wire = Wire::kExact;
  uint32_t silence_ms = 0;
  bool colocated = false;  // this rank is on the receiver's host
  uint32_t host_silence_ms = 60'000;
  int32_t rank_label = -1;  // the number that messages show for this rank, if it is not `rank`
  uint64_t host = 0;
  bool combines = false;  // it would combine with the other ranks of its host
  OwnReducer own_reducer;
  uint32_t generation = 0;   // how often the job's ranks have changed
  uint64_t attempt = 0;      // tells this generation from others of its number that never started
  std::string open_as;       // the name by which new processes ask to join; empty if they cannot
  bool is_joiner = false;    // these ranks only wait to be taken into the job of that name
  std::string launch;        // the name under which users see it, with their other communicators
  int32_t global_rank = -1;  // this rank's number there; -1 if each rank's is its `rank`
  int shown_rank() const { return rank_label >= 0 ? rank_label : rank; }
  static auto fields(auto& m) {
    return std::tie(m.job, m.rank_incarnation, m.job_incarnation, m.rank, m.world_size, m.chunk_bytes,
                    m.window, m.wire, m.silence_ms, m.colocated, m.host_silence_ms, m.rank_label, m.host,
                    m.combines, m.own_reducer, m.generation, m.attempt, m.open_as, m.is_joiner, m.launch,
                    m.global_rank);
  }
};

// Why the first rank of a job departed, as users are told. The fields are as in Failure.
struct Cause {
  std::string text;  // empty if none has
  Ranks ranks;
  bool is_close = false;
  bool operator==(const Cause&) const = default;
  static auto fields(auto& m) { return std::tie(m.text, m.ranks, m.is_close); }
};

// The rank takes no more answers of earlier views, and is in this one.
struct ViewAck {
  View view;
  uint64_t first_missing = 0;  // the first chunk whose result it does not hold
  uint64_t reach = kNoChunk;   // the first that it lacks and only a departed rank could help to make
  Cause cause;
  static auto fields(auto& m) { return std::tie(m.view, m.first_missing, m.reach, m.cause); }
};

struct Heartbeat {
  uint64_t first_missing = 0;
  uint64_t next_to_send = 0;       // the first chunk that it has not sent in this view
  uint64_t calls = 0;              // posted
  bool closing = false;            // it will leave once every rank's `first_missing` has reached its own
  bool accepts_rejoin = false;     // it would take this reducer back
  uint64_t unanswered = kNoChunk;  // the first chunk sent to this reducer and not yet answered
  uint16_t pool_size = 0;          // how many reducers it knows of
  static auto fields(auto& m) {
    return std::tie(m.first_missing, m.next_to_send, m.calls, m.closing, m.accepts_rejoin, m.unanswered,
                    m.pool_size);
  }
};

// A rank has closed or failed. The reducer passes a job's first Leave on to the other ranks. With kInProgress
// the rank only hangs up, and will dial again.
struct Leave {
  Status status = Status::kOk;  // what the others fail with; kOk after a normal close
  uint64_t first_missing = 0;
  std::string reason;
  Ranks ranks;  // these three as in Failure
  uint16_t reducer = kNoReducer;
  uint64_t call = 0;
  bool goes_on = false;  // in another generation of the job
  Ranks departed;        // by its view
  uint16_t rank = 0;     // the one that leaves; set by the reducer
  static auto fields(auto& m) {
    return std::tie(m.status, m.first_missing, m.reason, m.ranks, m.reducer, m.call, m.goes_on, m.departed,
                    m.rank);
  }
};

// Where a party that waits to join is to meet the job. The reducer passes it on to the party's ranks.
struct Invitation {
  uint64_t joiner = 0;
  std::string job;  // these three as in Join
  uint32_t generation = 0;
  uint64_t attempt = 0;
  uint16_t members = 0;     // the ranks that come from the last generation, which are the first
  uint16_t first_rank = 0;  // of this party
  uint16_t world_size = 0;
  static auto fields(auto& m) {
    return std::tie(m.joiner, m.job, m.generation, m.attempt, m.members, m.first_rank, m.world_size);
  }
};

// Where a sum held NaN or Inf.
struct NonFiniteEvent {
  uint64_t call = 0;   // 0 if there has been none
  Ranks ranks;         // whose inputs held one; none if the sum overflowed
  uint64_t at_us = 0;  // by the wall clock, which orders the events of several communicators
  bool operator==(const NonFiniteEvent&) const = default;
  static auto fields(auto& m) { return std::tie(m.call, m.ranks, m.at_us); }
};

// What a rank's process has seen of all its communicators. The reducer only shows it to users.
struct Observations {
  uint64_t process = 0;  // random
  Usage recent;
  // The rest is about calls within the host, which no reducer sees.
  uint64_t held_up_us = 0;  // how long the others there have waited for it, since this communicator was made
  bool has_call_on_host = false;
  NonFiniteEvent first_non_finite;  // as in JobState, but of its own input and with no ranks
  NonFiniteEvent latest_non_finite;
  bool operator==(const Observations&) const = default;
  static auto fields(auto& m) {
    return std::tie(m.process, m.recent, m.held_up_us, m.has_call_on_host, m.first_non_finite,
                    m.latest_non_finite);
  }
};

// ---- From a reducer ----

struct NewView {
  View view;
  Cause cause;
  static auto fields(auto& m) { return std::tie(m.view, m.cause); }
};

// Every rank that has not departed has acknowledged this view.
struct Start {
  View view;
  uint64_t job_incarnation = 0;
  uint64_t session = 0;      // the id of the lanes, which later views may share
  uint64_t first_chunk = 0;  // the lowest `first_missing`
  uint16_t lanes = 0;
  uint16_t local_ranks = 0;   // those on this reducer's host
  bool shares_hosts = false;  // two ranks that would combine are on one host
  uint64_t cut = 0;           // if ranks have departed: the others can all get the chunks before this one
  uint16_t hosts = 1;
  static auto fields(auto& m) {
    return std::tie(m.view, m.job_incarnation, m.session, m.first_chunk, m.lanes, m.local_ranks,
                    m.shares_hosts, m.cut, m.hosts);
  }
};

// A party of processes that waits to be taken into a job.
struct Joiner {
  uint64_t id = 0;  // the incarnation of the job in which it waits
  uint16_t ranks = 0;
  auto operator<=>(const Joiner&) const = default;
  static auto fields(auto& m) { return std::tie(m.id, m.ranks); }
};

// What the reducer knows of the ranks that have not departed. It is also the reducer's heartbeat.
struct Report {
  uint64_t min_first_missing = 0;
  uint64_t min_next_to_send = 0;
  uint64_t min_calls = 0;
  uint64_t closing_at = 0;  // the highest `first_missing` of a closing rank
  Ranks behind;             // have posted `min_calls`, while others have posted more
  Ranks absent;             // have not joined here
  Ranks closed;             // their connection ended without a Leave
  Ranks silent;             // send no heartbeats
  Ranks unreachable;        // those of `silent` whose host does not acknowledge packets either
  Ranks stalled;            // send heartbeats, while their chunks or answers do not get through
  uint32_t attached = 0;    // lane connections of the session, from all ranks
  Ranks left;               // have sent a Leave
  Ranks ended;              // have left for good, or were heard until their host closed; departed ones too
  std::vector<Joiner> joiners;
  uint32_t cpu_ns_per_mib = 0;  // what the bytes of all jobs, in and out, have lately cost its threads
  static auto fields(auto& m) {
    return std::tie(m.min_first_missing, m.min_next_to_send, m.min_calls, m.closing_at, m.behind, m.absent,
                    m.closed, m.silent, m.unreachable, m.stalled, m.attached, m.left, m.ended, m.joiners,
                    m.cpu_ns_per_mib);
  }
};

// The own reducers in the ranks' Joins, one for each host, once all ranks have joined.
struct OwnReducers {
  std::vector<OwnReducer> reducers;
  static auto fields(auto& m) { return std::tie(m.reducers); }
};

// The reducer is shutting down.
struct GoAway {
  static auto fields(auto& /*message*/) { return std::tie(); }
};

// ---- For `allsum status` ----

// In place of a Join. The answer is a ReducerState, then for each job a JobState and a RankState a rank.
struct StatusRequest {
  static auto fields(auto& /*message*/) { return std::tie(); }
};

// The counts are since the reducer started.
struct ReducerState {
  std::string version;
  ReducerId instance = 0;
  uint64_t uptime_ms = 0;
  uint32_t threads = 0;
  uint64_t memory_limit = 0;
  uint64_t memory_reserved = 0;
  uint64_t received_bytes = 0;
  uint64_t sent_bytes = 0;
  uint64_t chunks = 0;
  uint64_t calls = 0;
  uint64_t view_changes = 0;
  uint64_t refusals = 0;
  uint32_t jobs = 0;
  static auto fields(auto& m) {
    return std::tie(m.version, m.instance, m.uptime_ms, m.threads, m.memory_limit, m.memory_reserved,
                    m.received_bytes, m.sent_bytes, m.chunks, m.calls, m.view_changes, m.refusals, m.jobs);
  }
};

struct JobState {
  std::string job;
  uint64_t job_incarnation = 0;
  uint16_t world_size = 0;
  uint16_t pool_size = 0;
  uint16_t reducers_in_use = 0;
  uint64_t calls = 0;         // the highest that this reducer has answered a part of
  uint64_t result_bytes = 0;  // zero blocks included
  uint64_t recent_ms = 0;     // the time that `recently_waited_us` covers
  // The oldest chunk that some ranks have delivered and others have not. Its call is 0 if there is none.
  uint64_t open_call = 0;
  std::string open_call_text;
  uint64_t open_ms = 0;
  Ranks awaited;
  Ranks absent;  // these three as in Report
  Ranks closed;
  Ranks silent;
  NonFiniteEvent first_non_finite;
  NonFiniteEvent latest_non_finite;  // of those where some rank's input was finite
  uint32_t generation = 0;           // these three as in Join
  std::string open_as;
  bool is_joiner = false;
  Ranks departed;      // as in the view
  std::string launch;  // as in Join
  static auto fields(auto& m) {
    return std::tie(m.job, m.job_incarnation, m.world_size, m.pool_size, m.reducers_in_use, m.calls,
                    m.result_bytes, m.recent_ms, m.open_call, m.open_call_text, m.open_ms, m.awaited,
                    m.absent, m.closed, m.silent, m.first_non_finite, m.latest_non_finite, m.generation,
                    m.open_as, m.is_joiner, m.departed, m.launch);
  }
};

struct LongWait {
  uint32_t ended_ms_ago = 0;
  uint32_t ms = 0;
  bool operator==(const LongWait&) const = default;
  static auto fields(auto& m) { return std::tie(m.ended_ms_ago, m.ms); }
};

struct RankState {
  std::string address;     // empty unless it is connected
  uint64_t waited_us = 0;  // how long the others have waited for it
  uint64_t recently_waited_us = 0;
  std::vector<LongWait> long_waits;  // recent ones, with times so that several reducers' can be matched
  int32_t global_rank = -1;          // -1 if only the rank knows it, and has not joined
  uint64_t host = 0;
  Observations observations;  // its latest
  uint64_t recently_held_up_us = 0;
  static auto fields(auto& m) {
    return std::tie(m.address, m.waited_us, m.recently_waited_us, m.long_waits, m.global_rank, m.host,
                    m.observations, m.recently_held_up_us);
  }
};

using Message = std::variant<Open, Challenge, Proof, Refusal, Attach, Join, ViewAck, Heartbeat, Leave,
                             NewView, Start, Report, GoAway, StatusRequest, ReducerState, JobState, RankState,
                             OwnReducers, Invitation, Observations>;

// Workers and reducers send a heartbeat this often, so that a few late ones raise no alarm.
constexpr Duration heartbeat_interval(Duration silence) { return silence / 10; }

// One step of the digest that is a job's incarnation. It guards against accidents, not against peers who hold
// the token.
constexpr uint64_t mix(uint64_t digest, uint64_t value) {
  digest = (digest ^ value) * 0x9e3779b97f4a7c15 + 1;
  return digest ^ (digest >> 29);
}

}  // namespace allsum::proto
