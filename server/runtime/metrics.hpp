// The --metrics port: Prometheus' text format over the least HTTP that a scraper needs.
#pragma once

#include <functional>
#include <string>

#include "common/net/fd.hpp"
#include "server/core/registry.hpp"
#include "server/runtime/event_loop.hpp"

namespace allsum::server {

// What the runtime counts beside the registry.
struct Totals {
  uint64_t received_bytes = 0;
  uint64_t sent_bytes = 0;
  uint64_t chunks = 0;
  uint64_t failed_handshakes = 0;
};

std::string metrics_page(const Registry& registry, const Totals& totals);

// Answers one request, on the calling fiber.
void serve_http(EventLoop& loop, net::Fd socket, const std::function<std::string()>& metrics);

}  // namespace allsum::server
