// Everything that a worker reads from a reducer: the handshake, control messages and chunks.
#include <deque>
#include <map>

#include "client/lib/core/lane.hpp"
#include "client/lib/core/membership.hpp"
#include "tests/fuzz/handshake.hpp"

namespace allsum::fuzz {
namespace {

using namespace std::chrono_literals;
using proto::Kind;
using proto::Status;

enum Part : size_t { kHandshake, kRank, kParts };
enum Action : size_t {
  kControlBytes,
  kLaneBytes,
  kAnswer,
  kConnect,
  kBreak,
  kOpen,
  kPost,
  kWait,
  kClose,
  kActions
};

constexpr size_t kPoolSize = 2;
constexpr size_t kSlots = 4;  // with own reducers

client::CoreSettings settings_from(Input& input) {
  client::CoreSettings settings{.job = "job", .world_size = 3, .reducers = {"a", "b"}, .silence = 1s};
  settings.rank = input.number() % settings.world_size;
  settings.chunk_bytes = settings.least_chunk_bytes = 8 + 8 * (input.number() % 32);
  settings.chunk_bytes *= 2;
  settings.window = 1 + input.number() % 8;
  settings.most_window = 2 * settings.window;
  settings.most_own_reducers = kSlots - kPoolSize;
  settings.most_unused_entries = 1;
  settings.timeout = settings.join_timeout = 10s;
  return settings;
}

// One rank, whose reducers say what the input says. Its buffers are exactly as long as its calls, and freed
// when those return, so AddressSanitizer sees any stray access.
class Rank final : client::ControlIo {
 public:
  explicit Rank(client::CoreSettings settings) : settings_(std::move(settings)) {}

  void play(Input input) {
    for (tick(); !input.empty() && !membership_.has_ended(); tick()) {
      const size_t action = input.number() % kActions;
      const size_t subject = input.number();
      const ByteView piece = input.piece();
      const size_t reducer = subject % kSlots;
      if (action == kControlBytes) feed_control(reducer, resealed_message(piece));
      if (action == kLaneBytes && !lanes_.empty()) feed_lane(some_lane(subject), piece);
      if (action == kAnswer && !lanes_.empty()) answer(some_lane(subject), piece);
      if (action == kConnect && std::exchange(controls_[reducer].dialling, false)) {
        controls_[reducer].reader.emplace();
        membership_.on_connected(reducer, 1 + subject % 8, subject >= 128);
      }
      if (action == kBreak && controls_[reducer].reader) membership_.on_disconnected(reducer, kNetworkError);
      if (action == kOpen && !lane_specs_.empty()) open_requested_lanes();
      if (action == kPost) post(Input(piece));
      if (action == kWait) membership_.set_time(now_ += subject * 10ms);
      if (action == kClose && buffers_.empty()) membership_.close();
    }
    if (!membership_.has_ended()) return;
    require(proto::is_fatal(call_queue_.failure().status), "no peer can turn a failure into success");
    require_one_line(call_queue_.failure().text);
  }

 private:
  struct ControlConnection {
    bool dialling = false;
    std::optional<proto::MessageReader> reader;
  };
  struct OpenLane {
    OpenLane(Rank& rank, size_t reducer) : lane(rank.settings_, rank.call_queue_, rank.counters_, reducer) {}
    client::WorkerLane lane;
    std::deque<proto::ChunkHeader> asked;
  };
  struct Buffers {
    Bytes in;
    Bytes out;
  };
  static inline const proto::Failure kNetworkError{Status::kPoolLost, "trouble"};

  OpenLane& some_lane(size_t number) {
    return std::next(lanes_.begin(), static_cast<int>(number % lanes_.size()))->second;
  }

  void feed_control(size_t reducer, ByteView bytes) {
    std::optional<proto::MessageReader>& reader = controls_[reducer].reader;
    while (reader && !bytes.empty()) {
      const auto message = reader->filled(pour(bytes, reader->room()));
      if (reader->state() != proto::MessageReader::State::kSound)
        return membership_.on_disconnected(reducer, kNetworkError);
      if (message) membership_.on_message(reducer, *message);
    }
  }

  void feed_lane(OpenLane& open, ByteView piece) {
    const Bytes chunk = resealed_chunk(piece);
    ByteView bytes = chunk;
    std::vector<client::Answer> answered;
    const auto failure = open.lane.received(pour(bytes, open.lane.room()), answered);
    exchange(answered);
    if (failure) membership_.on_lane_lost(open.lane.reducer(), *failure);
  }

  // The right answer with the bits in `flips` inverted, so that the fuzzer need not guess a header.
  void answer(OpenLane& open, ByteView flips) {
    if (open.asked.empty()) return;
    proto::ChunkHeader header = open.asked.front();
    open.asked.pop_front();
    if (is_chunk(header)) {
      const bool receives = proto::receives(header.call, settings_.rank);
      header.form = receives ? proto::Form::kResult : proto::Form::kNone;
      header.blocks = receives ? blocks_of(header).all() : 0;
    }
    Bytes bytes = frame(header);
    for (size_t i = 0; i < std::min(flips.size(), bytes.size()); ++i) bytes[i] ^= flips[i];
    feed_lane(open, bytes);
  }

  void open_requested_lanes() {
    for (const proto::LaneId id : std::exchange(lane_specs_, {})) {
      expect_fence(lanes_.try_emplace(id, *this, id.reducer).first->second);
      membership_.on_lane_open(id.reducer, 1ms);
    }
  }

  void expect_fence(OpenLane& open) {
    open.asked = {{.chunk = call_queue_.epoch(), .form = proto::Form::kFence}};
  }

  void post(Input input) {
    if (!membership_.has_started()) return;
    proto::Call call{.kind = static_cast<Kind>(input.number() % proto::kKindNames.size())};
    const size_t type = input.number();
    call.dtype = static_cast<proto::Dtype>(type % proto::kDtypeNames.size());
    const auto wire = static_cast<proto::Wire>(type / proto::kDtypeNames.size() % proto::kWireNames.size());
    if (carries(wire, call.kind, call.dtype, call.op) &&
        proto::WireFormat{wire, call.dtype}.group_bytes() <= settings_.chunk_bytes) {
      call.wire = wire;
    }
    call.count = call.kind == Kind::kBarrier ? 0 : input.number();
    const auto bytes = [&](Kind has_parts) {
      return call.count * size_of(call.dtype) * (call.kind == has_parts ? settings_.world_size : 1);
    };
    Buffers& buffers = buffers_.emplace_back(
        Buffers{Bytes(bytes(Kind::kReduceScatter), std::byte{1}), Bytes(bytes(Kind::kAllGather))});
    call_queue_.post(call, buffers.in.data(), buffers.out.data());
  }

  void exchange(std::span<const client::Answer> answered) {
    std::vector<client::ChunkTask> tasks;
    call_queue_.exchange(0, answered, tasks, now_);
    for (const client::ChunkTask& task : tasks) {
      require(lanes_.contains(task.lane), "a chunk goes to a lane that exists");
      lanes_.at(task.lane).lane.add(task);
      lanes_.at(task.lane).asked.push_back(task.header);
    }
    for (auto& [id, open] : lanes_) {
      while (open.lane.has_outgoing()) open.lane.sent(copy_out(open.lane.outgoing(now_)));
    }
    while (buffers_.size() > call_queue_.posted_calls() - call_queue_.finished_calls()) buffers_.pop_front();
  }

  size_t copy_out(std::span<const iovec> parts) {
    sink_.clear();
    for (const iovec& part : parts) {
      const auto* data = static_cast<const std::byte*>(part.iov_base);
      sink_.insert(sink_.end(), data, data + part.iov_len);
    }
    return sink_.size();
  }

  void tick() {
    exchange({});
    membership_.tick();
    for (const auto& [source, name] : std::exchange(lookups_, {})) membership_.on_addresses(source, {name});
    membership_.tick();
  }

  void look_up(size_t source, const std::string& name, Duration /*max_age*/) override {
    lookups_[source] = name;
  }
  void dial(size_t reducer, const std::string& /*address*/, const std::string& /*secret*/) override {
    controls_.at(reducer) = {.dialling = true};
  }
  void hang_up(size_t reducer) override { controls_.at(reducer) = {}; }
  void park(size_t reducer) override { hang_up(reducer); }
  void close_parked(size_t /*reducer*/) override {}
  void send(size_t reducer, const proto::Message& message) override {
    require(controls_.at(reducer).reader.has_value(), "messages go only where there is a connection");
    require(encoded(message).size() <= proto::kMaxMessageBytes, "a reducer can read what it is sent");
  }
  void open_lane(size_t reducer, const proto::Attach& attach) override {
    lane_specs_.push_back({static_cast<uint16_t>(reducer), attach.lane});
  }
  void reset_lanes(const std::vector<bool>& closing) override {
    std::erase_if(lane_specs_, [&](proto::LaneId id) { return closing[id.reducer]; });
    std::erase_if(lanes_, [&](const auto& entry) { return closing[entry.first.reducer]; });
    for (auto& [id, open] : lanes_) {
      open.lane.fence();
      expect_fence(open);
    }
  }
  void log(LogLevel /*level*/, const std::string& line) override { require_one_line(line); }

  client::CoreSettings settings_;
  client::CommCounters counters_;
  client::CallQueue call_queue_{settings_, {[](size_t) {}, [] {}}};
  Time now_{};
  client::Membership membership_{settings_, call_queue_, counters_, *this, now_};
  std::map<size_t, std::string> lookups_;
  std::array<ControlConnection, kSlots> controls_;
  std::vector<proto::LaneId> lane_specs_;
  std::map<proto::LaneId, OpenLane> lanes_;
  std::deque<Buffers> buffers_;
  Bytes sink_;
};

// A call that loses a reducer after its first answers, and then the end of the job.
Script job(size_t kind, size_t rank) {
  proto::View first = proto::View::of(std::array<proto::ReducerId, 2>{1, 2});
  first.resize = {1, 0, 128, 2};
  first.window = 4;
  proto::View second = first.toggled(2);
  second.window = 5;
  Script script{kRank, rank, 7, 3};
  for (size_t reducer = 0; reducer < kPoolSize; ++reducer)
    script.step(kConnect, reducer).step(kControlBytes, reducer, encoded(proto::Report{}));
  for (size_t reducer = 0; reducer < kPoolSize; ++reducer)
    script.step(kControlBytes, reducer, encoded(proto::Start{first, 9, 5, 0, 1}));
  script.step(kControlBytes, 0, encoded(proto::OwnReducers{{{"", 1, "s"}, {"h", 2, "t"}}})).step(kConnect, 2);
  script.step(kOpen, 0).step(kPost, 0, Script{kind, 7 + 12 * (kind % 4), 40}.bytes);
  script.step(kAnswer, 0).step(kAnswer, 1);  // the fences
  script.step(kLaneBytes, 0, proto::plan_frame(4, {3, {0, 64}}));
  script.step(kAnswer, 0, Bytes(proto::kHeaderBytes)).step(kAnswer, 1).step(kWait, 20);
  script.step(kControlBytes, 0, encoded(proto::Report{1, 2, 1, 0, {1}, {}, {2}, {}}));
  script.step(kControlBytes, 1, encoded(proto::GoAway{}))
      .step(kControlBytes, 0, encoded(proto::NewView{second}));
  script.step(kControlBytes, 0, encoded(proto::Start{second, 9, 5, 0, 1}));
  for (size_t chunk = 0; chunk < 10; ++chunk) script.step(kAnswer, 0);
  script.step(kPost, 0, Script{kind, 0, 9}.bytes);
  if (rank == 0) {
    const Bytes payload = proto::encode_fault({.groups = {{{}, {0, 1}}, {{.chunk = 1}, {2}}}});
    Bytes fault = frame({.bytes = static_cast<uint32_t>(payload.size()), .form = proto::Form::kFault});
    std::ranges::copy(payload, fault.begin() + proto::kHeaderBytes);
    return script.step(kLaneBytes, 0, fault);
  }
  script.step(kAnswer, 0)
      .step(kClose, 0)
      .step(kControlBytes, 0, encoded(proto::Leave{Status::kOk, 2, "bye\n"}));
  return script.step(kControlBytes, 0, encoded(proto::Refusal{.reason = "full"}));
}

}  // namespace

void run(Input input) {
  if (input.number() % kParts == kHandshake) return feed_handshake(net::Side::kWorker, input);
  Rank rank(settings_from(input));
  rank.play(input);
}

std::vector<Script> seeds() {
  std::vector<Script> scripts = handshake_seeds(net::Side::kWorker, kHandshake);
  for (size_t kind = 0; kind < proto::kKindNames.size(); ++kind) {
    for (const size_t rank : {0, 1}) scripts.push_back(job(kind, rank));
  }
  return scripts;
}

}  // namespace allsum::fuzz
