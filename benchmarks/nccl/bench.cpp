// nccl-bench SCENARIO NUMBER...: one rank of a timing of the NCCL plugin. run.py starts the ranks.
// Each timing is printed as a line of the size and its seconds.
#include <sched.h>

#include <algorithm>
#include <cstdio>

#include "tests/nccl/driver/algorithms.hpp"

namespace allsum::driver {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kInFlight = 4;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// The first size is a warm-up, as in nccl-tests. Every result is checked.
void time_allreduces(FileBootstrap& world, const Arguments& sizes,
                     const std::function<void(std::span<float>)>& allreduce) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    std::vector<float> values = make_values(world.rank(), sizes[i] / sizeof(float));
    world.barrier();
    const Clock::time_point start = Clock::now();
    allreduce(values);
    if (i != 0) printf("%zu %.6f\n", sizes[i], seconds_since(start));
    world.barrier();
    expect_sums(values, world.size());
  }
}

DRIVER_SCENARIO("ring") {
  FakeNccl fake;
  Neighbours neighbours(fake, world, kRingBufferBytes);
  puts("connected");
  world.wait_for_file("shaped");
  time_allreduces(world, arguments,
                  [&](std::span<float> values) { ring_allreduce(neighbours, world, values); });
}

DRIVER_SCENARIO("chain") {
  FakeNccl fake;
  Chain group(fake, world, {.call_bytes = 1 << 20});
  time_allreduces(world, arguments,
                  [&](std::span<float> values) { group.allreduce(std::as_writable_bytes(values)); });
}

// Waits as NCCL's proxy does, which yields its core whenever nothing has moved.
void finish_oldest(Comm& comm) {
  while (!comm.test()) sched_yield();
}

// Half of a round trip.
double ping_pong(Neighbours& peers, size_t rank, size_t bytes) {
  const Clock::time_point start = Clock::now();
  peers.previous->post(peers.previous->memory().first(bytes));
  if (rank == 1) finish_oldest(*peers.previous);
  peers.next->post(peers.next->memory().first(bytes));
  finish_oldest(*peers.next);
  if (rank == 0) finish_oldest(*peers.previous);
  return seconds_since(start) / 2;
}

// The time for each of many messages from rank 0 to rank 1, with as many in flight as a ring has.
double stream(Neighbours& peers, size_t rank, size_t bytes) {
  constexpr size_t kMessages = 32;
  const Clock::time_point start = Clock::now();
  Comm& comm = rank == 0 ? *peers.next : *peers.previous;
  for (size_t number = 0; number < kMessages; ++number) {
    if (comm.in_flight() == kInFlight) finish_oldest(comm);
    comm.post(comm.memory().subspan(number % kInFlight * bytes, bytes));
  }
  while (comm.in_flight() != 0) finish_oldest(comm);
  ping_pong(peers, rank, 1);
  return seconds_since(start) / kMessages;
}

// Prints the median time through the plugin, then through the one that PEER_PLUGIN names. The two take turns,
// so that both see the same machine.
void compare(FileBootstrap& world, const Arguments& sizes, int repeats,
             double (*time)(Neighbours&, size_t, size_t)) {
  constexpr size_t kTurns = 40;
  FakeNccl ours;
  FakeNccl theirs("PEER_PLUGIN");
  const size_t room = kInFlight * std::ranges::max(sizes);
  std::array ways = {Neighbours(ours, world, room), Neighbours(theirs, world, room)};
  for (const size_t bytes : sizes) {
    std::array<std::vector<double>, 2> times;
    for (size_t turn = 0; turn < kTurns; ++turn) {
      for (int i = 0; i < repeats; ++i)
        times.at(turn % 2).push_back(time(ways.at(turn % 2), world.rank(), bytes));
    }
    for (auto& way : times) std::ranges::sort(way);
    printf("%zu %.9f %.9f\n", bytes, times[0][times[0].size() / 2], times[1][times[1].size() / 2]);
  }
  world.barrier();
}

DRIVER_SCENARIO("ping-pong") { compare(world, arguments, 40, ping_pong); }
DRIVER_SCENARIO("stream") { compare(world, arguments, 4, stream); }

}  // namespace
}  // namespace allsum::driver
