// A rank of a job that has something for `allsum status` to find.
// usage: troubled-job slow|nan|stuck RANK
#include <allsum/allsum.hpp>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

int main(int argc, char** argv) try {
  using namespace std::chrono_literals;
  if (argc != 3) return 2;
  allsum::Communicator comm;
  const std::string trouble = argv[1];
  const bool is_culprit = comm.rank() == std::stoi(argv[2]);
  std::vector<float> values(1000);
  for (int call = 1; call <= 2000; ++call) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i + comm.rank() + 1);
    // As in training, the other ranks catch it from the sum.
    if (trouble == "nan" && (is_culprit ? call >= 5 : call > 5)) values[777] = NAN;
    if (trouble == "stuck" && is_culprit && call == 7) std::this_thread::sleep_for(200s);
    std::this_thread::sleep_for(trouble == "slow" && is_culprit ? 200ms : 50ms);
    comm.allreduce(values.data(), values.data(), values.size());
  }
  return 0;
} catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
