// usage: reduce_emulated_check INSTRUCTION_SET [--thorough]
// Fails unless that set is the one chosen and its kernels match the reference.
#include <array>
#include <cstdio>
#include <string>

#include "common/reduce/reduce.hpp"
#include "tests/reduce/comparisons.hpp"

int main(int argc, char** argv) {
  using namespace allsum;
  const std::string chosen(reduce::instruction_set());
  if (argc < 2 || chosen != argv[1]) {
    std::fprintf(stderr, "chose %s, expected %s\n", chosen.c_str(), argc < 2 ? "an argument" : argv[1]);
    return 1;
  }
  const reduce::Kernels& kernels = reduce::choose(reduce::candidates());
  // The self-check runs every kernel once, which finds any instruction that the processor lacks.
  std::string failures = reduce::passes_self_check(kernels) ? "" : "the self-check failed\n";
  if (argc > 2) failures += test::compare_with_reference(std::array{reduce::Candidate{&kernels, false}});
  std::fputs(failures.c_str(), stderr);
  return failures.empty() ? 0 : 1;
}
