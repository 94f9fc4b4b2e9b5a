// Linked against the real driver and NCCL, and never run. The link fails if either lacks a function that the
// library looks up at run time.
#include "client/cuda/libraries.hpp"

#define ADDRESS_OF(function) &::function,  // NOLINT(bugprone-macro-parentheses)

volatile allsum::cuda::Driver real_driver = {ALLSUM_DRIVER_FUNCTIONS(ADDRESS_OF)};
volatile allsum::cuda::Nccl real_nccl = {ALLSUM_NCCL_FUNCTIONS(ADDRESS_OF)};

int main() { return 0; }
