#pragma once

#include <future>
#include <vector>

#include "common/base/time.hpp"
#include "common/net/address.hpp"

namespace allsum::net {

// The outcome of resolve(), which may be still to come.
using Lookup = std::shared_future<std::vector<Address>>;

// Never blocks. All of a process's communicators ask for the same names, so a lookup is shared while it runs,
// and until it is `max_age` old.
Lookup look_up(const config::Endpoint& endpoint, Duration max_age = {});

inline bool is_done(const Lookup& lookup) {
  return lookup.wait_for(Duration::zero()) == std::future_status::ready;
}

}  // namespace allsum::net
