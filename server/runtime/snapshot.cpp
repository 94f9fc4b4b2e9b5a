#include "server/runtime/snapshot.hpp"

#include <map>
#include <vector>

#include "common/net/clock.hpp"

namespace allsum::server {
namespace {

using namespace std::chrono_literals;

proto::JobSnapshot describe(const Job& job, const OpenChunk* open) {
  proto::JobSnapshot result = job.stats()->read(net::now());
  proto::JobState& state = result.state;
  state.job = job.terms().job;
  state.job_incarnation = job.job_incarnation();
  state.generation = job.terms().generation;
  state.open_as = job.terms().open_as;
  state.is_joiner = job.terms().is_joiner;
  // Ranks can derive different names, and all reducers must show the same.
  state.launch = job.members()[0].launch.empty() ? job.terms().launch : job.members()[0].launch;
  state.departed = job.view().departed;
  state.world_size = job.terms().world_size;
  state.pool_size = static_cast<uint16_t>(job.pool_size());
  state.reducers_in_use = static_cast<uint16_t>(job.view().in_use());
  state.absent = job.ranks_in(Job::Presence::kAbsent);
  state.closed = job.ranks_in(Job::Presence::kClosed);
  state.silent = job.silent_ranks();
  for (uint16_t rank = 0; rank < state.world_size; ++rank) {
    const Job::Member& member = job.members()[rank];
    proto::RankState& shown = result.ranks[rank];
    if (member.peer != nullptr) shown.address = member.peer->address();
    shown.global_rank = member.global_rank < 0 && job.terms().global_rank < 0 ? rank : member.global_rank;
    shown.host = member.host;
    shown.observations = member.observations;
  }
  if (open != nullptr) {
    state.open_call = open->header.call.number;
    state.open_call_text = proto::describe(open->header.call);
    state.open_ms = open->age / 1ms;
    state.awaited = open->awaited;
  }
  return result;
}

std::vector<OpenChunk> collect_open_chunks(EventLoop& loop, LaneThreads threads) {
  std::vector<std::future<std::vector<OpenChunk>>> answers;
  for (const auto& thread : threads) answers.push_back(thread->query_open_chunks());

  std::vector<OpenChunk> chunks;
  Waiter waiter(loop);
  const Time deadline = net::now() + 1s;
  for (auto& answer : answers) {
    const auto ready = [&answer] { return answer.wait_for(0s) == std::future_status::ready; };
    while (!ready() && net::now() < deadline && waiter.sleep(1ms)) {
    }
    if (ready()) std::ranges::move(answer.get(), std::back_inserter(chunks));
  }
  return chunks;
}

}  // namespace

proto::Snapshot take_snapshot(EventLoop& loop, const Registry& registry, LaneThreads threads) {
  const std::vector<OpenChunk> open_chunks = collect_open_chunks(loop, threads);
  proto::Snapshot snapshot{{.version = ALLSUM_VERSION,
                            .threads = static_cast<uint32_t>(threads.size()),
                            .memory_limit = registry.budget().limits().memory,
                            .memory_reserved = registry.budget().reserved_memory(),
                            .view_changes = registry.view_changes(),
                            .refusals = registry.refusals(),
                            .jobs = static_cast<uint32_t>(registry.jobs())}};
  for (const auto& thread : threads) {
    snapshot.reducer.received_bytes += thread->traffic().received_bytes;
    snapshot.reducer.sent_bytes += thread->traffic().sent_bytes;
    snapshot.reducer.chunks += thread->traffic().chunks;
    snapshot.reducer.calls += thread->traffic().calls;
  }

  std::map<const JobStats*, const OpenChunk*> oldest;
  for (const OpenChunk& chunk : open_chunks) {
    const OpenChunk*& known = oldest[chunk.job.get()];
    if (known == nullptr || chunk.header.chunk < known->header.chunk) known = &chunk;
  }
  registry.for_each_job(
      [&](const Job& job) { snapshot.jobs.push_back(describe(job, oldest[job.stats().get()])); });
  return snapshot;
}

}  // namespace allsum::server
