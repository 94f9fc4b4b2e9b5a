#include "proto/usage.hpp"

namespace allsum::proto {

void Usage::add(const Usage& other, double kept) {
  const auto join = [kept](uint64_t& own, uint64_t more) {
    own = more + (kept < 1 ? static_cast<uint64_t>(kept * static_cast<double>(own)) : own);
  };
  join(bytes, other.bytes);
  join(link_bytes, other.link_bytes);
  join(ring_bytes, other.ring_bytes);
  join(moving_us, other.moving_us);
  join(late_us, other.late_us);
  for (size_t each = 0; each < kPaces; ++each) join(paced_us[each], other.paced_us[each]);
  if (pace() == other.pace() && !other.reducer_name().empty()) reducer = other.reducer;
}

}  // namespace allsum::proto
