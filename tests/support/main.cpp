#define CATCH_CONFIG_RUNNER
#include <unistd.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "tests/support/catch.hpp"

namespace {

// A pool or a launcher in the developer's own environment must not reach the tests.
void forget_outside_settings() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    for (const char* prefix :
         {"ALLSUM_", "NCCL_", "RANK=", "WORLD_SIZE=", "MASTER_", "TORCHELASTIC_", "OMPI_", "PMIX_", "SLURM_",
          "CLUSTER_SPEC=", "TF_CONFIG=", "CLOUD_ML_JOB_ID="}) {
      if (text.starts_with(prefix)) names.push_back(text.substr(0, text.find('=')));
    }
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): a crash fails the test too
  forget_outside_settings();
  // A test's ranks share this machine, and must still go through the reducers. tests/hosts turns it on again.
  setenv("ALLSUM_SHARED_MEMORY", "0", 1);
  return Catch::Session().run(argc, argv) == 0 ? 0 : 1;
}
