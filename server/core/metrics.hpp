// The --metrics port: Prometheus' text format over the least HTTP that a scraper needs.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "proto/snapshot.hpp"

namespace allsum::server {

struct Pages {
  std::function<proto::Snapshot()> snapshot;
  bool draining = false;
};

std::string answer_http(std::string_view request, const Pages& pages);

}  // namespace allsum::server
