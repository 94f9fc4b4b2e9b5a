// The kernels against the reference. Free of Catch2, so that they also cross-compile and run under an
// emulator. Each returns a line for each case that differs.
#pragma once

#include <array>
#include <span>
#include <string>

#include "common/reduce/kernels.hpp"

namespace allsum::test {

using KernelSets = std::span<const reduce::Candidate>;

// Every type and operator, with counts around each vector, block, tile and chunk border, at odd addresses.
std::string compare_counts(KernelSets sets);

// Every type and operator, with from 1 to 4096 inputs.
std::string compare_input_counts(KernelSets sets);

// Every operator on all pairs of 8-bit values, all 16-bit values, and all pairs of the wider types' edge
// cases.
std::string compare_values(KernelSets sets);

// Widening all 16-bit values, and narrowing them and the fp32 values on and beside each rounding border.
std::string compare_conversions(KernelSets sets);

// The search for NaN and Inf, with every pattern of a value's top 16 bits at some place among finite values.
std::string compare_non_finite_scans(KernelSets sets);

inline constexpr std::array kComparisons = {compare_counts, compare_input_counts, compare_values,
                                            compare_conversions, compare_non_finite_scans};

}  // namespace allsum::test
