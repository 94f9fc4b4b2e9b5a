// The pages of the --metrics port, over the least HTTP that a scraper or a probe needs.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "proto/snapshot.hpp"

namespace allsum::server {

struct HttpPages {
  std::function<proto::Snapshot()> snapshot;
  bool draining = false;
};

// The whole response to `request`.
std::string answer_http(std::string_view request, const HttpPages& pages);

}  // namespace allsum::server
