// Everything that a reducer reads from a worker: the handshake, control messages and chunks.
#include <array>
#include <memory>
#include <set>

#include "server/core/lane_stats.hpp"
#include "server/core/registry.hpp"
#include "tests/fuzz/handshake.hpp"

namespace allsum::fuzz {
namespace {

using namespace std::chrono_literals;

enum Part : size_t { kHandshake, kControl, kLane, kParts };
enum Action : size_t { kBytes, kFlush, kClose, kDrain, kActions };

proto::Join join_of(uint16_t rank, uint16_t world_size, uint64_t job_incarnation = 0) {
  return {"job", rank + 1U, job_incarnation, rank, world_size, 64,   4,           {},
          1000,  false,     60'000,          -1,   rank,       true, {"", 7, "s"}};
}

proto::View first_view() { return {{{1}, {2}}, 2}; }

struct Connection final : server::Peer {
  void send(const proto::Message& message) override {
    require(!dismissed, "nothing is sent after hanging up");
    require(encoded(message).size() <= proto::kMaxMessageBytes, "a worker can read what it is sent");
    ++messages[message.index()];
  }
  void hang_up() override { dismissed = true; }
  std::string address() const override { return "a peer"; }
  bool encrypted() const override { return false; }
  bool host_answers() const override { return true; }

  proto::MessageReader reader;
  std::array<size_t, std::variant_size_v<proto::Message>> messages{};
  bool joined = false;
  bool dismissed = false;
};

// A registry with one well-behaved job, and connections that say what the input says.
class Control final : server::ControlIo {
 public:
  Control() {
    proto::Join join = join_of(0, 1);
    join.job = kBystander;
    join.silence_ms = UINT32_MAX;
    registry_.on_join(bystander_, join, now_);
    registry_.on_message(bystander_, proto::ViewAck{first_view()}, now_);
    require(sessions_.size() == 1, "an honest job starts");
  }

  void play(Input input) {
    while (!input.empty()) {
      const size_t action = input.number() % kActions;
      const size_t subject = input.number();
      const ByteView piece = input.piece();
      std::unique_ptr<Connection>& connection = connections_[subject % connections_.size()];
      if (action == kBytes) feed(connection, resealed_message(piece));
      if (action == kFlush) registry_.tick(now_ += subject * 20ms);
      if (action == kClose) close(connection);
      if (action == kDrain) registry_.drain();
      for (auto& each : connections_) {
        if (each && each->dismissed) close(each);
      }
    }
    for (auto& each : connections_) close(each);
    require(!bystander_.dismissed && bystander_.messages[proto::Message(proto::Leave{}).index()] == 0 &&
                sessions_ == std::set<uint64_t>{1},
            "another job is left alone");
    registry_.on_closed(bystander_);
    require(registry_.jobs() == 0 && registry_.budget().reserved_memory() == 0 && sessions_.empty(),
            "all that a job held is given back");
  }

 private:
  static constexpr std::string_view kBystander = "innocent";
  static constexpr uint64_t kMemory = 64 << 20;

  void feed(std::unique_ptr<Connection>& connection, ByteView bytes) {
    if (!connection) connection = std::make_unique<Connection>();
    while (!bytes.empty() && !connection->dismissed) {
      const auto message = connection->reader.filled(pour(bytes, connection->reader.room()));
      if (connection->reader.state() != proto::MessageReader::State::kSound) return close(connection);
      if (!message) continue;
      const auto* join = std::get_if<proto::Join>(&*message);
      if (std::exchange(connection->joined, true)) {
        registry_.on_message(*connection, *message, now_);
      } else if (join != nullptr && join->job != kBystander) {
        registry_.on_join(*connection, *join, now_);
      } else {
        return close(connection);
      }
      require(registry_.budget().reserved_memory() <= kMemory, "jobs stay within the budget");
    }
  }

  void close(std::unique_ptr<Connection>& connection) {
    if (connection) registry_.on_closed(*connection);
    connection.reset();
  }

  uint64_t open_session(const server::Grant& grant,
                        const std::shared_ptr<server::JobStats>& /*stats*/) override {
    widen_session(*sessions_.insert(++last_session_).first, grant);
    return last_session_;
  }
  void widen_session(uint64_t session, const server::Grant& grant) override {
    require(sessions_.contains(session), "only a session that is open gains lanes");
    require(
        grant.lanes > 0 && grant.lanes * grant.shape.world_size * grant.shape.buffer_bytes <= grant.memory,
        "a session's buffers were paid for");
  }
  void retire_session(uint64_t session) override {
    require(sessions_.erase(session) == 1, "a session ends once");
  }
  uint32_t attached(uint64_t session) const override { return sessions_.count(session); }
  proto::Ranks awaited(uint64_t session, uint64_t /*chunk*/) override {
    require(sessions_.contains(session), "only a session that is open is asked about");
    return {0};
  }
  void log(LogLevel /*level*/, const std::string& line) override { require_one_line(line); }

  std::set<uint64_t> sessions_;
  uint64_t last_session_ = 0;
  Time now_{};
  Connection bystander_;
  std::array<std::unique_ptr<Connection>, 6> connections_;
  server::Registry registry_{*this, {.memory = kMemory, .connections = 10000, .jobs = 4, .lanes = 4}, 1};
};

// Sends a rank up to `most` bytes, which a worker's reader must accept.
void flush(server::ReducerLane& lane, size_t rank, size_t most, proto::ChunkReader& worker) {
  std::array<iovec, 4> parts{};
  size_t sent = 0;
  for (const iovec& part : lane.outgoing(rank, parts)) {
    ByteView bytes(static_cast<const std::byte*>(part.iov_base), std::min(part.iov_len, most - sent));
    for (sent += bytes.size(); !bytes.empty();) {
      worker.filled(pour(bytes, worker.room()));
      while (worker.state() == proto::ChunkReader::State::kReady) worker.pop();
      require(worker.state() == proto::ChunkReader::State::kIncomplete,
              "a lane sends only well-formed frames");
    }
  }
  lane.sent(rank, sent);
}

void feed_lane(Input input) {
  const size_t world_size = 1 + input.number() % 8;
  const size_t chunk_bytes = 8 + 16 * input.number();
  const size_t frames = 1 + input.number() % 3;
  server::TrafficCounters traffic;
  server::LaneStats stats(std::make_shared<server::JobStats>(world_size), traffic.calls,
                          [] { return Time{}; });
  server::ReducerLane lane({world_size, chunk_bytes, frames * proto::ChunkReader::largest_frame(chunk_bytes)},
                           traffic, &stats);
  std::vector<proto::ChunkReader> workers;
  workers.reserve(world_size);
  for (size_t rank = 0; rank < world_size; ++rank) workers.emplace_back(world_size, chunk_bytes, 0);
  while (!input.empty()) {
    const size_t action = input.number() % kActions;
    const size_t subject = input.number();
    const Bytes piece = resealed_chunk(input.piece());
    // Ranks must agree before anything is summed, so one step can speak for all of them.
    const bool for_all = subject >= 128;
    for (size_t rank = 0; rank < world_size; ++rank) {
      if (!for_all && rank != subject % world_size) continue;
      ByteView bytes = piece;
      if (action == kBytes) lane.received(rank, pour(bytes, lane.room(rank)));
      if (action == kFlush && lane.has_outgoing(rank)) flush(lane, rank, 1 + 8 * subject, workers[rank]);
      if (action == kClose) lane.drop(rank);
    }
    lane.advance();
    stats.publish();
  }
}

void add_control_seeds(std::vector<Script>& scripts) {
  const proto::View first = first_view();
  for (const uint64_t job_incarnation : {0, 99}) {
    Script script{kControl};
    for (const uint16_t rank : {0, 1}) {
      script.step(kBytes, rank, encoded(join_of(rank, 2, job_incarnation)))
          .step(kBytes, rank, encoded(proto::ViewAck{first}));
    }
    for (const size_t rank : {0, 1}) {
      script.step(kBytes, rank, encoded(proto::ViewAck{first.toggled(1), 3}));
      script.step(kBytes, rank, encoded(proto::Heartbeat{3, 4, 2, rank == 0, true})).step(kFlush, 30);
    }
    script.step(kBytes, 2, encoded(join_of(1, 2))).step(kClose, 1).step(kFlush, 200);
    script.step(kBytes, 0, encoded(proto::Leave{proto::Status::kTimedOut, 3, "too\nlate"}));
    scripts.push_back(script.step(kBytes, 3, encoded(join_of(1, 2, job_incarnation))).step(kDrain, 0));
  }
  scripts.push_back(Script{kControl}
                        .step(kBytes, 0, encoded(join_of(0, 2)))
                        .step(kBytes, 1, encoded(join_of(1, 3)))
                        .step(kFlush, 99));
}

void add_lane_seeds(std::vector<Script>& scripts) {
  for (size_t type = 0; type < proto::kDtypeNames.size(); ++type) {
    const auto dtype = static_cast<proto::Dtype>(type);
    const proto::Call call{1, 96 / size_of(dtype), 0, static_cast<proto::Kind>(type % 5), dtype};
    Script script{kLane, 1, 8, 1};
    for (size_t rank = 0; rank < 2; ++rank) {
      const bool gives = proto::contributes(call, rank);
      const proto::Form form = gives ? proto::Form::kInput : proto::Form::kNone;
      script.step(kBytes, rank, frame({0, call, 96, form, gives ? 7U >> rank : 0}));
    }
    proto::Call sum{2, call.count, 0, proto::Kind::kAllReduce, dtype};
    if (carries(proto::Wire::kInt8, sum.kind, dtype, sum.op)) sum.wire = proto::Wire::kInt8;
    const auto sum_bytes = static_cast<uint32_t>(sum.format().groups_in(102) * sum.format().group_bytes());
    script.step(kBytes, 128, frame({.chunk = 7, .form = proto::Form::kFence})).step(kFlush, 128);
    script.step(kBytes, 0, proto::plan_frame(9, {4, {1, 0}}));
    script.step(kBytes, 128, frame({1, sum, sum_bytes, proto::Form::kInput, 5}));
    scripts.push_back(script.step(kFlush, 0).step(kClose, 1).step(kFlush, 128));
  }
}

}  // namespace

void run(Input input) {
  const size_t part = input.number() % kParts;
  if (part == kHandshake) feed_handshake(net::Side::kReducer, input);
  if (part == kControl) Control().play(input);
  if (part == kLane) feed_lane(input);
}

std::vector<Script> seeds() {
  std::vector<Script> scripts = handshake_seeds(net::Side::kReducer, kHandshake);
  add_control_seeds(scripts);
  add_lane_seeds(scripts);
  return scripts;
}

}  // namespace allsum::fuzz
