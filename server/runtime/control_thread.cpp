#include "server/runtime/control_thread.hpp"

#include <algorithm>

#include "common/base/scope_exit.hpp"
#include "common/base/text.hpp"
#include "proto/limits.hpp"
#include "server/runtime/http.hpp"
#include "server/runtime/log.hpp"
#include "server/runtime/snapshot.hpp"

namespace allsum::server {
namespace {

using namespace std::chrono_literals;

constexpr Duration kHandshakeLimit = 10s;
constexpr Duration kTick = 50ms;
constexpr size_t kMetricsConnections = 8;
constexpr uint64_t kProgramBytes = 12 << 20;

size_t acceptor_capacity(const ReducerSettings& settings) {
  return std::clamp<size_t>(std::min(settings.memory / 16 / kConnectionBytes, settings.descriptors / 8), 4,
                            4096);
}

Limits limits_of(const ReducerSettings& settings) {
  const size_t pending = acceptor_capacity(settings) + kMetricsConnections;
  const size_t own_descriptors = 8 + 3 * (settings.threads + 1) + pending;
  return {.memory = settings.memory,
          .overhead = std::min(settings.memory / 2, kProgramBytes + pending * kConnectionBytes),
          .connections = settings.descriptors - std::min(settings.descriptors, own_descriptors),
          .jobs = settings.jobs,
          .lanes = std::min(settings.threads, proto::kMaxLanes)};
}

}  // namespace

class ControlThread::AcceptedConnection final : public Peer {
 public:
  AcceptedConnection(EventLoop& loop, net::Fd socket)
      : channel(std::move(socket)),
        waiter(std::in_place, loop, channel.stream().socket()),
        address_(net::to_string(net::peer_address(channel.stream().socket()))) {}

  void send(const proto::Message& message) override {
    // Reports are not queued: each replaces the one before, and a stopped worker would let them pile up.
    if (channel.has_unsent() && std::holds_alternative<proto::Report>(message)) return;
    channel.send(message);
    if (channel.has_unsent() || channel.stream().failed()) waiter->wake();
  }
  void hang_up() override {
    hung_up = true;
    waiter->wake();
  }
  std::string address() const override { return address_; }
  bool encrypted() const override { return channel.stream().encrypted(); }
  bool host_answers() const override {
    const net::Stream& stream = channel.stream();
    return stream.failed() && !stream.damaged() ? stream.ended_by_peer()
                                                : !net::is_unacknowledged(stream.socket());
  }

  // Asks the worker to dial again. On a lane the worker expects chunks and reads this as one with a bad
  // checksum, so the message must be at least as long as a chunk's header.
  void report_damage() {
    channel.send(
        proto::Refusal{proto::Status::kRefused, "a message reached the reducer with a bad checksum", true});
  }

  // The next message. Empty once the connection has failed or been hung up on, or the deadline has passed.
  std::optional<proto::Message> next(Time deadline) {
    while (!hung_up) {
      channel.flush();
      if (auto message = channel.receive()) return message;
      if (!wait(channel.has_unsent(), deadline)) break;
    }
    return std::nullopt;
  }

  bool wait(bool for_writing, Time deadline) {
    waiter->readable = false;
    waiter->writable = !for_writing;
    return !channel.stream().failed() && waiter->wait(deadline);
  }

  net::Channel channel;
  std::optional<Waiter> waiter;
  bool is_authenticated = false;  // it has passed the handshake
  bool hung_up = false;

 private:
  std::string address_;
};

ControlThread::ControlThread(const ReducerSettings& settings, net::Fd listener, net::Fd metrics_listener)
    : settings_(settings),
      registry_(*this, limits_of(settings), instance_),
      acceptor_(
          loop_, std::move(listener), acceptor_capacity(settings),
          [this](net::Fd socket, Acceptor::PendingSlot& slot) { serve(std::move(socket), slot); },
          [this](net::Fd socket) { reject(std::move(socket)); }) {
  for (size_t i = 0; i < settings.threads; ++i) lane_threads_.push_back(std::make_unique<LaneThread>());
  if (metrics_listener) {
    metrics_acceptor_.emplace(
        loop_, std::move(metrics_listener), kMetricsConnections,
        [this](net::Fd socket, Acceptor::PendingSlot&) {
          serve_http(loop_, std::move(socket), {[this] { return snapshot(); }, registry_.draining()});
        },
        [](net::Fd) {});
    loop_.spawn([this] { metrics_acceptor_->run(); });
  }
  loop_.spawn([this] { run_ticks(); });
  loop_.spawn([this] { acceptor_.run(); });
}

ControlThread::~ControlThread() { loop_.stop(); }

void ControlThread::drain(Duration limit) {
  const auto drained = std::make_shared<std::promise<void>>();
  const std::future<void> done = drained->get_future();
  loop_.spawn([this, drained] {
    acceptor_.close();
    registry_.drain();
    Waiter waiter(loop_);
    while (registry_.jobs() > 0 && waiter.sleep(5ms)) {
    }
    drained->set_value();
  });
  done.wait_for(limit);
}

void ControlThread::serve(net::Fd socket, Acceptor::PendingSlot& slot) {
  AcceptedConnection connection(loop_, std::move(socket));
  net::Stream& stream = connection.channel.stream();
  const std::optional<proto::Message> first = read_first_message(connection, slot);
  if (!first) {
    if (!stream.damaged()) return;
    connection.report_damage();
    // An authenticated worker may still be writing, and could see the connection closed before it has read
    // why. So only the others are hung up on.
    connection.hung_up = !connection.is_authenticated;
  } else if (const auto* join = std::get_if<proto::Join>(&*first)) {
    // However this fiber ends, the registry must not keep a pointer to its connection.
    const ScopeExit forget([&] { registry_.on_closed(connection); });
    registry_.on_join(connection, *join, now());
    if (!connection.hung_up) slot.release();
    serve_rank(connection);
  } else if (const auto* attach = std::get_if<proto::Attach>(&*first)) {
    const auto found = sessions_.find(attach->session);
    if (found != sessions_.end() && attach->lane < found->second.grant.lanes &&
        attach->rank < found->second.grant.shape.world_size) {
      slot.release();
      ++found->second.attached;
      connection.waiter.reset();
      return thread_of(found->second, attach->lane).attach(attach->session, attach->rank, std::move(stream));
    }
  } else if (std::holds_alternative<proto::StatusRequest>(*first)) {
    answer_status_request(connection);
  } else {
    registry_.refuse(connection, {.reason = "a connection must begin by joining a job"});
  }
  connection.channel.flush();
  if (connection.hung_up) shutdown(stream.socket().get(), SHUT_WR);
  if (!stream.failed() || !first) linger(stream.socket(), *connection.waiter);
}

// Runs the handshake, and returns the message that says what the connection is for.
std::optional<proto::Message> ControlThread::read_first_message(AcceptedConnection& connection,
                                                                Acceptor::PendingSlot& slot) {
  Time deadline = net::now() + kHandshakeLimit;
  net::Handshake handshake(net::Side::kReducer, settings_.credentials, instance_);
  for (auto before = handshake.stage(); !handshake.advance(connection.channel); before = handshake.stage()) {
    if (handshake.stage() != before) deadline = net::now() + kHandshakeLimit;
    // Before authentication only whole messages are progress, so a peer that trickles bytes is evicted.
    if (handshake.stage() != before || before >= net::Handshake::Stage::kProven) {
      slot.note_progress();
    } else {
      slot.note_stall();
    }
    if (connection.wait(handshake.wants_write(connection.channel), deadline)) continue;
    const net::Stream& stream = connection.channel.stream();
    // A peer that just closes, such as a port probe or a worker that gave up its attempt, is not logged.
    if (!stream.ended_by_peer())
      log_failed_handshake(connection.address(), stream.failed() ? stream.error() : "no handshake in time");
    return std::nullopt;
  }
  slot.note_progress();
  connection.is_authenticated = true;
  return connection.next(net::now() + kHandshakeLimit);
}

void ControlThread::serve_rank(AcceptedConnection& connection) {
  // A stopped rank cannot dial again, so only this connection can show that its host is back.
  net::keep_retransmitting(connection.channel.stream().socket());
  if (ticker_ != nullptr) ticker_->wake();
  while (const auto message = connection.next(kNever)) {
    registry_.on_message(connection, *message, now());
    EventLoop::yield();
  }
  const net::Stream& stream = connection.channel.stream();
  if (!stream.damaged()) return;
  log(LogLevel::kWarning, cat("worker ", connection.address(), ": ", stream.error()));
  connection.report_damage();
  // The rank stays a member while it dials again, or the others would be told that its process has ended.
  linger(stream.socket(), *connection.waiter);
}

void ControlThread::answer_status_request(AcceptedConnection& connection) {
  log(LogLevel::kDebug, cat("status asked from ", connection.address()));
  const proto::Snapshot state = snapshot();
  const Time deadline = net::now() + kHandshakeLimit;
  const auto send = [&](const proto::Message& message) {
    connection.channel.send(message);
    while (connection.channel.has_unsent() && connection.wait(true, deadline)) connection.channel.flush();
    return !connection.channel.has_unsent();
  };
  if (!send(state.reducer)) return;
  for (const proto::JobSnapshot& job : state.jobs) {
    if (!send(job.state) || !std::ranges::all_of(job.ranks, send)) return;
    EventLoop::yield();
  }
}

void ControlThread::reject(net::Fd socket) {
  const std::string why =
      cat("it is out of file descriptors (its `ulimit -n` is ", settings_.descriptors, ")");
  log_failed_handshake(net::to_string(net::peer_address(socket)), why);
  net::Channel channel(std::move(socket));
  channel.receive();  // unread bytes would turn the close into a reset
  channel.send(proto::Refusal{proto::Status::kRefused, why});
}

// Anyone can cause these lines, so after a burst of 100 they are held to ten a second.
void ControlThread::log_failed_handshake(const std::string& address, const std::string& why) {
  ++failed_handshakes_;
  const Time time = net::now();
  if (log_paced_until_ > time + 10s) {
    ++unlogged_failures_;
    return;
  }
  log_paced_until_ = std::max(log_paced_until_, time) + 100ms;
  log(LogLevel::kWarning, cat("refused ", address, ": ", why));
  if (const uint64_t skipped = std::exchange(unlogged_failures_, 0))
    log(LogLevel::kWarning, cat(skipped, " refusals before that one were not logged"));
}

void ControlThread::run_ticks() {
  Waiter waiter(loop_);
  ticker_ = &waiter;
  while (is_idle_ ? waiter.wait() : waiter.sleep(kTick)) {
    cpu_cost_.tick(lane_threads_, net::now());
    registry_.tick(now());
    is_idle_ = registry_.jobs() == 0;
    registry_.for_each_job([time = net::now()](const Job& job) { job.stats()->age(time); });
  }
  ticker_ = nullptr;
}

Time ControlThread::now() { return awake_.at(net::now()); }

uint64_t ControlThread::open_session(const Grant& grant, const std::shared_ptr<JobStats>& stats) {
  loop_.thread().check();
  const uint64_t id = random_id();
  sessions_[id] = {{grant.shape}, stats, next_thread_};
  widen_session(id, grant);
  return id;
}

void ControlThread::widen_session(uint64_t session, const Grant& grant) {
  Session& entry = sessions_.at(session);
  for (; entry.grant.lanes < grant.lanes; ++next_thread_)
    thread_of(entry, entry.grant.lanes++).open(session, grant.shape, entry.stats);
}

void ControlThread::retire_session(uint64_t session) {
  const auto entry = sessions_.extract(session);
  for (size_t lane = 0; lane < entry.mapped().grant.lanes; ++lane)
    thread_of(entry.mapped(), lane).retire(session);
}

uint32_t ControlThread::attached(uint64_t session) const { return sessions_.at(session).attached; }

proto::Ranks ControlThread::awaited(uint64_t session, uint64_t chunk) {
  Session& entry = sessions_.at(session);
  entry.open_chunk_queries.resize(entry.grant.lanes);
  proto::Ranks ranks;
  for (size_t lane = 0; lane < entry.open_chunk_queries.size(); ++lane) {
    std::future<std::vector<OpenChunk>>& query = entry.open_chunk_queries[lane];
    if (query.valid() && query.wait_for(0s) != std::future_status::ready) continue;
    for (const OpenChunk& open : query.valid() ? query.get() : std::vector<OpenChunk>()) {
      if (open.job == entry.stats && open.header.chunk == chunk) ranks = open.awaited;
    }
    query = thread_of(entry, lane).query_open_chunks();
  }
  return ranks;
}

LaneThread& ControlThread::thread_of(const Session& session, size_t lane) {
  return *lane_threads_[(session.first_thread + lane) % lane_threads_.size()];
}

void ControlThread::log(LogLevel level, const std::string& line) { server::log(level, line); }

proto::Snapshot ControlThread::snapshot() {
  loop_.thread().check();
  proto::Snapshot state = take_snapshot(loop_, registry_, lane_threads_);
  state.reducer.instance = instance_;
  state.reducer.uptime_ms = (net::now() - started_) / 1ms;
  state.reducer.refusals += failed_handshakes_;
  return state;
}

}  // namespace allsum::server
