#include "common/net/lookup.hpp"

#include <map>
#include <memory>

#include "common/config/per_process.hpp"
#include "common/net/clock.hpp"
#include "common/net/thread.hpp"

namespace allsum::net {
namespace {

struct Latest {
  Lookup lookup;
  Time began{};
};

constinit config::PerProcess<std::map<config::Endpoint, Latest>> latest_lookups;

}  // namespace

Lookup look_up(const config::Endpoint& endpoint, Duration max_age) {
  if (std::vector<Address> numeric = resolve_numeric(endpoint); !numeric.empty()) {
    std::promise<std::vector<Address>> done;
    done.set_value(std::move(numeric));
    return done.get_future();
  }
  const auto lookups = latest_lookups.lock();
  Latest& latest = (*lookups)[endpoint];
  if (latest.lookup.valid() && (!is_done(latest.lookup) || now() - latest.began < max_age))
    return latest.lookup;
  // getaddrinfo can block for many seconds and cannot be interrupted, so it runs on a detached thread.
  const auto task =
      std::make_shared<std::packaged_task<std::vector<Address>()>>([endpoint] { return resolve(endpoint); });
  Lookup lookup = task->get_future();
  start_thread("allsum-lookup", [task] { (*task)(); }).detach();
  latest = {lookup, now()};
  return lookup;
}

}  // namespace allsum::net
