// Addresses as people write them. The parsers throw std::invalid_argument, naming the setting.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "proto/limits.hpp"

namespace allsum::config {

struct Endpoint {
  std::string host;  // a name, IPv4, or IPv6 without brackets
  uint16_t port = 0;

  auto operator<=>(const Endpoint&) const = default;
};

std::string to_string(const Endpoint& endpoint);

// "host", "host:port" or "[::1]:port". Port 0, which asks the kernel for a free one, is allowed.
Endpoint parse_endpoint(std::string_view name, std::string_view text,
                        uint16_t default_port = proto::kDefaultPort);

// Endpoints between commas or spaces. They come back sorted, so every rank numbers the reducers alike.
std::vector<Endpoint> parse_pool(std::string_view name, std::string_view text);

}  // namespace allsum::config
