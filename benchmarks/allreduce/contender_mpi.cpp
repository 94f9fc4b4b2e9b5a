// mpirun's flags choose the algorithm.
#include <mpi.h>

#include "benchmarks/allreduce/timing.hpp"

namespace allsum::lab {

const std::string_view kUsage = "STEPS";

void run(const std::vector<std::string>& arguments) {
  int rank = 0;
  int world_size = 0;
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  run_steps(parse_steps(arguments[0]), rank, world_size, [](std::span<float> data) {
    return [data] {
      MPI_Allreduce(MPI_IN_PLACE, data.data(), static_cast<int>(data.size()), MPI_FLOAT, MPI_SUM,
                    MPI_COMM_WORLD);
    };
  });
  MPI_Finalize();
}

}  // namespace allsum::lab
