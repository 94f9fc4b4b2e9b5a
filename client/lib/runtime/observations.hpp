// What this process has seen of all its communicators together. Any thread may call these.
#pragma once

#include "common/base/time.hpp"
#include "proto/messages.hpp"

namespace allsum::client {

void note_usage(const proto::Usage& usage);
// The other ranks of this host have waited for this one.
void note_held_up(Time from, Time until);
// This rank's input held NaN or Inf.
void note_non_finite(const proto::NonFiniteEvent& event, bool with_all_of_its_host);
// A group within this host has begun (1) or ceased (-1) to have a call in flight.
void count_calls_on_host(int change);

proto::Observations observations();
// Tells `allsum run` of all usage so far.
void report_usage(const std::string& run_socket);

}  // namespace allsum::client
