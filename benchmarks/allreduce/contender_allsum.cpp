#include <allsum/allsum.hpp>

#include "benchmarks/allreduce/timing.hpp"

namespace allsum::lab {
namespace {

void run(const std::vector<std::string>& arguments) {
  Communicator comm;
  run_steps(parse_steps(arguments[0]), comm.rank(), comm.world_size(), [&](std::span<float> data) {
    return [&comm, data] { comm.allreduce(data.data(), data.data(), data.size()); };
  });
}

}  // namespace
}  // namespace allsum::lab

int main(int argc, char** argv) {
  return allsum::lab::guarded_main(argc, argv, 1, "STEPS", allsum::lab::run);
}
