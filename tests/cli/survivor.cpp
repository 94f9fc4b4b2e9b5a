// survivor HOW STATUS: rank 2 of three kills itself, and the others go on in one of the ways below. Then they
// print "went on", and rank 1 exits with STATUS.
#include <unistd.h>

#include <allsum/allsum.hpp>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <string>

namespace {

constexpr int kVictim = 2;

void wait_for_loss(allsum::Communicator& comm) {
  try {
    comm.barrier();
  } catch (const allsum::Error& error) {
    if (error.status() != ALLSUM_PEER_LOST) throw;
  }
}

allsum::Communicator create_for_two() {
  const std::string job = std::getenv("ALLSUM_JOB");
  allsum::Options options;
  options.world_size = 2;
  options.job = job.c_str();
  return allsum::Communicator(options);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: survivor shrink|create|abort|alone|idle|fail STATUS");
  const std::string how = argv[1];
  if (how == "alone") allsum_report_generation();
  allsum::Communicator comm;
  int32_t victim = getpid();
  comm.broadcast(&victim, &victim, 1, kVictim);
  // The others answer only once they have the broadcast's result. They may not get this call's.
  const allsum::Request arrival = comm.ibarrier();
  if (comm.rank() == kVictim) {
    arrival.wait();
    std::raise(SIGKILL);
  }
  while (kill(victim, 0) == 0 || how == "idle") usleep(10'000);

  if (how == "shrink" || how == "create") wait_for_loss(comm);
  if (how == "shrink") comm.shrink();
  if (how == "abort") comm.abort();
  if (how == "create" || how == "abort") comm = create_for_two();
  how == "alone" ? allsum_report_generation() : comm.barrier();
  std::cout << "went on\n" << std::flush;
  return comm.rank() == 1 ? std::stoi(argv[2]) : 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
