// What a worker's process has measured of its calls, for `allsum status` and the last line of `allsum run`.
// No result depends on it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <tuple>

namespace allsum::proto {

// What keeps calls from going faster, once every rank has made them.
enum class Pace : uint8_t {
  kLinks,  // the workers'
  kPool,
  kLinksOrPool,  // only a trial of the workers' own reducers would tell which
  kReducer,
  kReducersCpu,
  kWorkersCpu,
  kFirstAnswers,  // the calls are too small to fill anything
};
inline constexpr size_t kPaces = 7;

struct Usage {
  uint64_t bytes = 0;  // of the calls' buffers. Ranks that send from one host count a part each
  // What the busier direction of the host's link has carried for these calls, and would for the best ring.
  uint64_t link_bytes = 0;
  uint64_t ring_bytes = 0;
  uint64_t moving_us = 0;  // with any call in flight, but for `late_us`
  uint64_t late_us = 0;    // spent waiting for a rank to make a call
  std::array<uint64_t, kPaces> paced_us{};
  std::array<char, 96> reducer{};  // the one that pace() means, if any. The size is fixed for a RunReport

  Pace pace() const { return static_cast<Pace>(std::ranges::max_element(paced_us) - paced_us.begin()); }
  std::string_view reducer_name() const { return {reducer.begin(), std::ranges::find(reducer, '\0')}; }
  // Adds `other` to the part `kept` of this.
  void add(const Usage& other, double kept = 1);

  bool operator==(const Usage&) const = default;
  static auto fields(auto& m) {
    return std::tie(m.bytes, m.link_bytes, m.ring_bytes, m.moving_us, m.late_us, m.paced_us, m.reducer);
  }
};

}  // namespace allsum::proto
