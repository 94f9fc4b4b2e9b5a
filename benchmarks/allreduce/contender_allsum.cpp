#include <allsum/allsum.hpp>

#include "benchmarks/allreduce/timing.hpp"

namespace allsum::lab {

const std::string_view kUsage = "STEPS";

void run(const std::vector<std::string>& arguments) {
  Communicator comm;
  run_steps(parse_steps(arguments[0]), comm.rank(), comm.world_size(), [&](std::span<float> data) {
    return [&comm, data] { comm.allreduce(data.data(), data.data(), data.size()); };
  });
}

}  // namespace allsum::lab
