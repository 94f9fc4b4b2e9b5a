#pragma once

#include <algorithm>
#include <random>
#include <span>
#include <vector>

using Bytes = std::vector<std::byte>;
using Random = std::mt19937_64;

// Gives a reader some of `rest`, and says how much.
inline size_t trickle(std::span<const std::byte>& rest, std::span<std::byte> room, Random& random) {
  const size_t bytes = std::min({rest.size(), room.size(), 1 + random() % (random() % 2 == 0 ? 7 : 5000)});
  std::copy_n(rest.begin(), bytes, room.begin());
  rest = rest.subspan(bytes);
  return bytes;
}
