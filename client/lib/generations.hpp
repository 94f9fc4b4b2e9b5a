// Runs Regrouping and Joining on the caller's thread, with real communicators.
#pragma once

#include <memory>

#include "client/lib/handle.hpp"

namespace allsum::client {

struct Successor {
  std::unique_ptr<allsum_comm> comm;  // null after a failure, or if this rank has left or nothing has changed
  proto::Failure failure;
};

Successor regroup(allsum_comm& comm, Ballot::Wish wish);
// `settings` are those of the job in which this rank's party waits.
Successor join(RuntimeSettings settings);

}  // namespace allsum::client
