#pragma once

#include "common/net/fd.hpp"
#include "server/core/http_pages.hpp"
#include "server/runtime/event_loop.hpp"

namespace allsum::server {

// Answers one request to the --metrics port, on the calling fiber.
void serve_http(EventLoop& loop, net::Fd socket, const HttpPages& pages);

}  // namespace allsum::server
