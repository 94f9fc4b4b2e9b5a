#include "server/runtime/lane_thread.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <numeric>

#include "common/base/scope_exit.hpp"
#include "common/net/clock.hpp"

namespace allsum::server {
namespace {

constexpr std::chrono::seconds kLingerLimit(10);

// Does at most one read and one write, so that the lane serves its ranks fairly. True if a chunk was summed.
bool serve_once(ReducerLane& lane, size_t rank, net::Stream& stream, Waiter& waiter) {
  if (const std::span<std::byte> room = lane.room(rank); waiter.readable && !room.empty()) {
    const size_t bytes = stream.read(room);
    // A short read empties the socket, but does not show an end that came with the same event.
    waiter.readable = bytes == room.size() || waiter.is_ending;
    lane.received(rank, bytes);
  }
  const bool summed = lane.advance();
  if (waiter.writable && lane.has_outgoing(rank)) {
    std::array<iovec, 128> storage;
    const std::span<iovec> parts = lane.outgoing(rank, storage);
    // Not zero-copy: one small buffer goes to every rank while it is in cache, and is used again at once.
    const size_t bytes = stream.write(parts);
    waiter.writable =
        bytes == std::accumulate(parts.begin(), parts.end(), size_t{0},
                                 [](size_t sum, const iovec& part) { return sum + part.iov_len; });
    lane.sent(rank, bytes);
  }
  if (stream.failed()) lane.drop(rank);
  return lane.advance() || summed;
}

}  // namespace

void LaneThread::ServedLane::wake_all() {
  for (Waiter* fiber : fibers) {
    if (fiber != nullptr) fiber->wake();
  }
}

void LaneThread::open(uint64_t session, const LaneShape& shape, const std::shared_ptr<JobStats>& stats) {
  loop_.spawn([this, session, shape, stats] {
    times_.follow_this_thread();
    auto served = std::make_shared<ServedLane>();
    served->stats.emplace(stats, traffic_.calls, net::now);
    served->lane.emplace(shape, traffic_, &*served->stats);
    served->fibers.resize(shape.world_size);
    served->attached.resize(shape.world_size);
    lanes_[session] = served;
  });
}

void LaneThread::attach(uint64_t session, size_t rank, net::Stream stream) {
  loop_.spawn([this, session, rank, shared = std::make_shared<net::Stream>(std::move(stream))] {
    const auto found = lanes_.find(session);
    if (found == lanes_.end() || found->second->attached[rank]) return;
    const std::shared_ptr<ServedLane> served = found->second;
    served->attached[rank] = true;
    if (shared->encrypted()) served->lane->trust_payloads_of(rank);
    serve(*served, rank, *shared);
  });
}

void LaneThread::retire(uint64_t session) {
  loop_.spawn([this, session] {
    if (const auto entry = lanes_.extract(session)) {
      entry.mapped()->stats->publish();
      entry.mapped()->lane.reset();
      entry.mapped()->wake_all();
    }
  });
}

std::future<std::vector<OpenChunk>> LaneThread::query_open_chunks() {
  const auto answer = std::make_shared<std::promise<std::vector<OpenChunk>>>();
  auto future = answer->get_future();
  loop_.spawn([this, answer] {
    std::vector<OpenChunk> chunks;
    for (const auto& [session, served] : lanes_) {
      served->stats->publish();
      if (auto chunk = served->stats->open_chunk(served->lane->inputs())) chunks.push_back(std::move(*chunk));
    }
    answer->set_value(std::move(chunks));
  });
  return future;
}

void LaneThread::serve(ServedLane& served, size_t rank, net::Stream& stream) {
  Waiter waiter(loop_, stream.socket());
  Waiter*& entry = served.fibers[rank];
  const ScopeExit forget([&entry] { entry = nullptr; });
  while (served.lane) {
    ReducerLane& lane = *served.lane;
    entry = nullptr;  // so that wake_all() skips this fiber
    if (serve_once(lane, rank, stream, waiter)) served.wake_all();
    entry = &waiter;
    if (stream.damaged()) break;  // the worker must get to read TLS's alert
    if (stream.failed()) return;
    if ((waiter.readable && !lane.room(rank).empty()) || (waiter.writable && lane.has_outgoing(rank)))
      waiter.wake();
    if (!waiter.wait()) return;
  }
  linger(stream.socket(), waiter);
}

void linger(const net::Fd& socket, Waiter& waiter) {
  const Time deadline = net::now() + kLingerLimit;
  thread_local std::array<std::byte, 16 << 10> discarded;
  do {
    const ssize_t bytes = recv(socket.get(), discarded.data(), discarded.size(), 0);
    if (bytes == 0 || (bytes < 0 && errno != EAGAIN)) return;
    waiter.readable = bytes > 0;
    if (waiter.readable) waiter.wake();
  } while (waiter.wait(deadline));
}

}  // namespace allsum::server
