// checked-worker [MOST_BYTES]: a rank that makes checked calls until any rank gets SIGUSR1. SIGUSR2 aborts it
// from another thread. It prints lines of NAME=NUMBER, whose times are CLOCK_MONOTONIC seconds.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <iostream>
#include <thread>
#include <utility>

#include "common/base/scope_exit.hpp"
#include "common/base/text.hpp"
#include "tests/faults/workload.hpp"

namespace allsum::test {
namespace {

constexpr double kReportInterval = 0.2;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

sigset_t commands() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGUSR1);
  sigaddset(&signals, SIGUSR2);
  return signals;
}

void obey_signal(Communicator& comm, std::atomic<bool>& asked_to_stop) {
  const sigset_t signals = commands();
  int signal = 0;
  sigwait(&signals, &signal);
  asked_to_stop = signal == SIGUSR1;
  if (asked_to_stop) return;
  comm.abort();
  std::cerr << "aborted_at=" + std::to_string(now()) + "\n";
}

void report(const Communicator& comm, uint64_t wrong, double longest_step) {
  const allsum_counters counters = comm.counters();
  std::cout << cat("longest_step=", std::to_string(longest_step), " wrong=", wrong, " calls=", counters.calls,
                   " bytes=", counters.bytes_received, " failovers=", counters.failovers,
                   " rejoins=", counters.rejoins, " chunks_replayed=", counters.chunks_replayed,
                   " partial_chunks_dropped=", counters.partial_chunks_dropped,
                   " reducers_in_use=", counters.reducers_in_use, " reducers=", counters.reducers,
                   " hosts=", counters.hosts, "\n")
            << std::flush;
}

Hosts find_hosts(Communicator& comm) {
  if (comm.counters().hosts == comm.world_size()) return {};
  const uint64_t own = std::hash<std::string>()(allsum_host_id());
  std::vector<uint64_t> all(comm.world_size());
  comm.allgather(&own, all.data(), 1, ALLSUM_UINT64);
  Hosts hosts;
  for (const uint64_t host : all) hosts.push_back(cat(host));
  return hosts;
}

int work(size_t most_bytes) {
  Communicator comm;
  std::atomic<bool> asked_to_stop = false;
  const std::jthread signal_thread([&] { obey_signal(comm, asked_to_stop); });
  const ScopeExit end_signal_thread([] { kill(getpid(), SIGUSR1); });
  const Workload workload(comm.world_size(), most_bytes, find_hosts(comm));
  comm.barrier();

  uint64_t wrong = 0;
  double longest_step = 0;
  double reported_at = 0;
  int32_t stop = 0;
  for (uint64_t step = 0; stop == 0; ++step) {
    const double start = now();
    if (const std::string difference = workload.step(comm, step); !difference.empty()) {
      ++wrong;
      std::cerr << cat("wrong result in step ", step, ": ", difference, "\n");
    }
    stop = asked_to_stop ? 1 : 0;
    comm.allreduce(&stop, &stop, 1, ALLSUM_MAX);
    longest_step = std::max(longest_step, now() - start);
    if (stop == 0 && now() - reported_at < kReportInterval) continue;
    report(comm, wrong, std::exchange(longest_step, 0));
    reported_at = now();
  }
  return wrong == 0 ? 0 : 1;
}

}  // namespace
}  // namespace allsum::test

int main(int argc, char** argv) try {
  const sigset_t signals = allsum::test::commands();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return allsum::test::work(argc > 1 ? std::stoul(argv[1]) : 256 << 10);
} catch (const allsum::Error& error) {
  std::cerr << "failed_at=" << std::to_string(allsum::test::now()) << ' '
            << allsum_status_name(error.status()) << ": " << error.what() << '\n';
  return 3;
}
