// The kernels against the reference. It has no Catch2, so that it cross-compiles and runs under an emulator.
#pragma once

#include <span>
#include <string>

#include "common/reduce/kernels.hpp"

namespace allsum::test {

using KernelSets = std::span<const reduce::Candidate>;

// Returns a line for each case that differs.
std::string compare_with_reference(KernelSets sets);

}  // namespace allsum::test
