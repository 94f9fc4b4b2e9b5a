// What this process has seen of all its communicators together. Any thread may call these.
#pragma once

#include "common/base/time.hpp"
#include "proto/messages.hpp"

namespace allsum::client {

void note_usage(const proto::Usage& usage);
// The other ranks of this host have waited for this one.
void note_held_up(Time from, Time until);
// This rank's input held NaN or Inf, at that time by the wall clock.
void note_non_finite(uint64_t at_us, bool with_all_of_its_host);
// A group within this host has begun (1) or ceased (-1) to have a call in flight.
void count_calls_on_host(int change);

proto::Observations observations();
// Tells `allsum run` of all usage so far. Only a last report waits for room.
void report_usage(bool is_last);

}  // namespace allsum::client
