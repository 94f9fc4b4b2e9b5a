// nccl-bench SCENARIO NUMBER...: one rank of a timing of the NCCL plugin. run.py starts the ranks.
// Each timing is printed as a line of the size and its seconds.
#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "client/nccl/transfer.hpp"
#include "common/net/socket.hpp"
#include "tests/nccl/driver/algorithms.hpp"

namespace allsum::driver {
namespace {

using Clock = std::chrono::steady_clock;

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
  world.wait_for_file("shaped");
  time_allreduces(world, arguments,
                  [&](std::span<float> values) { ring_allreduce(neighbours, world, values); });
}

DRIVER_SCENARIO("chain") {
  FakeNccl fake;
  Chain group(fake, world);
  time_allreduces(world, arguments,
                  [&](std::span<float> values) { group.allreduce(std::as_writable_bytes(values)); });
}

// One connection for both directions, with Nagle's delay off.
net::Fd bare_socket(FileBootstrap& world) {
  const net::Fd listener = net::listen_on(net::resolve_numeric({"127.0.0.1", 0}).at(0));
  net::Address address = net::local_address(listener);
  Handle handle{};
  std::memcpy(handle.data(), &address.storage, address.size);
  std::memcpy(&address.storage, world.all_gather(handle).front().data(), address.size);
  net::Fd socket;
  if (world.rank() == 1) socket = net::start_connect(address);
  wait_for("the bare connection", [&] { return socket || (socket = net::accept_from(listener)); });
  world.barrier();
  return socket;
}

void keep_to_own_core(size_t rank) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  for (size_t core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed) && rank-- != 0) CPU_CLR(core, &allowed);
  }
  expect(sched_setaffinity(0, sizeof allowed, &allowed) == 0, "a core for each rank");
}

// Two ranks, both spinning. Prints the median one-way time through the plugin, then through a bare socket.
// The two take turns, so that both see the same machine.
DRIVER_SCENARIO("ping-pong") {
  constexpr int kTurns = 20;
  constexpr int kTrips = 200;
  FakeNccl fake;
  Neighbours peers(fake, world, std::ranges::max(arguments));
  const net::Fd bare = bare_socket(world);
  keep_to_own_core(world.rank());

  const auto finish = [](Comm& comm) {
    while (comm.in_flight() != 0) comm.test();
  };
  for (const size_t bytes : arguments) {
    const auto out = peers.next->memory().first(bytes);
    const auto in = peers.previous->memory().first(bytes);
    const auto plugin_trip = [&] {
      peers.previous->post(in);
      if (world.rank() == 1) finish(*peers.previous);
      peers.next->post(out);
      finish(*peers.next);
      finish(*peers.previous);
    };
    const auto bare_receive = [&] {
      for (size_t got = 0; got < bytes;) got += nccl::bytes_moved(recv(bare.get(), &in[got], bytes - got, 0));
    };
    const auto bare_trip = [&] {
      if (world.rank() == 1) bare_receive();
      for (size_t put = 0; put < bytes;)
        put += nccl::bytes_moved(send(bare.get(), &out[put], bytes - put, 0));
      if (world.rank() == 0) bare_receive();
    };
    const std::array<std::function<void()>, 2> ways = {plugin_trip, bare_trip};
    std::array<std::vector<double>, 2> times;
    for (size_t turn = 0; turn < kTurns * ways.size(); ++turn) {
      for (int trip = 0; trip < kTrips; ++trip) {
        const Clock::time_point start = Clock::now();
        ways.at(turn % 2)();
        times.at(turn % 2).push_back(seconds_since(start) / 2);
      }
    }
    for (auto& way : times) std::ranges::sort(way);
    printf("%zu %.9f %.9f\n", bytes, times[0][kTurns * kTrips / 2], times[1][kTurns * kTrips / 2]);
  }
}

}  // namespace
}  // namespace allsum::driver
