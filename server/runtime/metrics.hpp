// The --metrics port: Prometheus' text format over the least HTTP that a scraper needs.
#pragma once

#include <functional>

#include "common/net/fd.hpp"
#include "proto/snapshot.hpp"
#include "server/runtime/event_loop.hpp"

namespace allsum::server {

struct Pages {
  std::function<proto::Snapshot()> snapshot;
  bool draining = false;
};

// Answers one request, on the calling fiber.
void serve_http(EventLoop& loop, net::Fd socket, const Pages& pages);

}  // namespace allsum::server
