#include "common/config/endpoint.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "common/base/text.hpp"
#include "common/config/values.hpp"

namespace allsum::config {
namespace {

constexpr auto kNowhere = std::string_view::npos;

bool is_host_name(const std::string& host) {
  if (host.empty() || host.size() > 253) return false;
  if (host.find_first_not_of("0123456789.") == kNowhere) {
    in_addr address{};
    return inet_pton(AF_INET, host.c_str(), &address) == 1;
  }
  return host.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-_") == kNowhere;
}

// One spelling for each IPv6 address, or nothing if it is not one.
std::string canonical_ipv6(std::string_view text) {
  const size_t zone = std::min(text.find('%'), text.size());
  in6_addr address{};
  if (inet_pton(AF_INET6, std::string(text.substr(0, zone)).c_str(), &address) != 1) return {};
  std::array<char, INET6_ADDRSTRLEN> spelling{};
  inet_ntop(AF_INET6, &address, spelling.data(), spelling.size());
  return cat(spelling.data(), printable(text.substr(zone)));
}

}  // namespace

std::string to_string(const Endpoint& endpoint) {
  const bool ipv6 = endpoint.host.find(':') != kNowhere;
  return cat(ipv6 ? "[" : "", endpoint.host, ipv6 ? "]:" : ":", endpoint.port);
}

Endpoint parse_endpoint(std::string_view name, std::string_view text, uint16_t default_port) {
  std::string_view rest = trim(text);
  Endpoint endpoint{{}, default_port};
  if (const size_t close = rest.find(']'); rest.starts_with('[') && close != kNowhere) {
    endpoint.host = canonical_ipv6(rest.substr(1, close - 1));
    rest.remove_prefix(close + 1);
  } else {
    endpoint.host = lower_case(rest.substr(0, rest.find(':')));
    rest.remove_prefix(endpoint.host.size());
    if (!is_host_name(endpoint.host)) endpoint.host.clear();
  }
  if (endpoint.host.empty() || (!rest.empty() && rest.rfind(':') != 0)) {
    reject(name, text, "HOST or HOST:PORT, with an IPv6 address in brackets");
  }
  if (!rest.empty()) {
    const std::string what = cat("the port in ", name, " (", quote(text), ")");
    endpoint.port = static_cast<uint16_t>(parse_integer(what, rest.substr(1), 0, UINT16_MAX));
  }
  return endpoint;
}

std::vector<Endpoint> parse_pool(std::string_view name, std::string_view text) {
  const std::string entry_name = cat("an entry of ", name);
  std::vector<Endpoint> pool;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::min(text.find_first_of(", \t\r\n", at), text.size());
    if (end > at) {
      const std::string_view entry = text.substr(at, end - at);
      pool.push_back(parse_endpoint(entry_name, entry));
      if (pool.back().port == 0) reject(entry_name, entry, "a port from 1 to 65535");
    }
    at = end + 1;
  }
  if (pool.empty() || pool.size() > proto::kMaxReducers) {
    reject(name, text, cat("1 to ", proto::kMaxReducers, " reducers as HOST[:PORT],..."));
  }
  std::sort(pool.begin(), pool.end());
  if (const auto twice = std::adjacent_find(pool.begin(), pool.end()); twice != pool.end()) {
    throw std::invalid_argument(cat(name, " lists ", to_string(*twice), " twice"));
  }
  return pool;
}

}  // namespace allsum::config
