// With two more arguments, CALL_BYTES and IN_FLIGHT, it posts each buffer in calls of that size, as NCCL
// does.
#include <algorithm>
#include <allsum/allsum.hpp>
#include <cstdio>
#include <deque>

#include "benchmarks/allreduce/timing.hpp"

namespace allsum::lab {
namespace {

void allreduce_in_calls(Communicator& comm, std::span<float> data, size_t call_count, size_t in_flight) {
  std::deque<Request> requests;
  for (size_t at = 0; at < data.size(); at += call_count) {
    if (requests.size() == in_flight) {
      requests.front().wait();
      requests.pop_front();
    }
    requests.push_back(comm.iallreduce(&data[at], &data[at], std::min(call_count, data.size() - at)));
  }
  requests.back().wait();
}

}  // namespace

const std::string_view kUsage = "STEPS";

void run(const std::vector<std::string>& arguments) {
  const size_t call_count = arguments.size() > 1 ? std::stoul(arguments[1]) / sizeof(float) : 0;
  const size_t in_flight = call_count > 0 ? std::stoul(arguments.at(2)) : 0;
  Communicator comm;
  run_steps(parse_steps(arguments[0]), comm.rank(), comm.world_size(), [&](std::span<float> data) {
    return [&, data] {
      call_count > 0 ? allreduce_in_calls(comm, data, call_count, in_flight)
                     : comm.allreduce(data.data(), data.data(), data.size());
    };
  });
  const allsum_counters counters = comm.counters();
  std::printf("bytes a send: %.0f\n",
              static_cast<double>(counters.bytes_sent) / static_cast<double>(counters.sends));
}

}  // namespace allsum::lab
