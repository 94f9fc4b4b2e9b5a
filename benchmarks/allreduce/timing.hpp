// The data, the check and the clock that every contender in a comparison shares.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace allsum::lab {

// One checked call on this many floats, then the timed ones, back to back.
struct Step {
  size_t count;
  int timed_calls;
};

// "BYTESxCALLS,...", such as "1024x50,16777216x3".
std::vector<Step> parse_steps(const std::string& text);

// Given a buffer, gives the function that sums it over all ranks, in place.
using Contender = std::function<std::function<void()>(std::span<float>)>;

// Prints "BYTES SECONDS_A_CALL" for each step. Throws on a wrong sum.
void run_steps(const std::vector<Step>& steps, int rank, int world_size, const Contender& contender);

// Each program defines these for timing.cpp's main, which asks for an argument for each word of the usage.
extern const std::string_view kUsage;
void run(const std::vector<std::string>& arguments);

}  // namespace allsum::lab
