#include "common/net/address.hpp"

#include <netdb.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <system_error>

#include "common/base/text.hpp"

namespace allsum::net {
namespace {

int look_up(const config::Endpoint& endpoint, int flags, std::vector<Address>& addresses) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int error = getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &found);
  if (error != 0) return error;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    Address& address = addresses.emplace_back();
    address.size = entry->ai_addrlen;
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return 0;
}

}  // namespace

config::Endpoint to_endpoint(const Address& address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getnameinfo(address.get(), address.size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {"unknown", 0};
  }
  // A socket that listens on both families shows an IPv4 peer as "::ffff:1.2.3.4".
  const std::string_view text = host.data();
  const bool is_mapped = text.starts_with("::ffff:") && text.find('.') != std::string_view::npos;
  return {std::string(is_mapped ? text.substr(7) : text), static_cast<uint16_t>(std::stoi(port.data()))};
}

std::string to_string(const Address& address) { return config::to_string(to_endpoint(address)); }

bool is_loopback(const Address& address) {
  const std::string host = to_endpoint(address).host;
  return host == "::1" || host.starts_with("127.");
}

std::vector<Address> resolve(const config::Endpoint& endpoint) {
  std::vector<Address> addresses;
  if (const int error = look_up(endpoint, 0, addresses); error != 0) {
    const std::string cause =
        error == EAI_SYSTEM ? std::generic_category().message(errno) : gai_strerror(error);
    throw std::runtime_error(cat("cannot resolve ", endpoint.host, ": ", cause));
  }
  return addresses;
}

std::vector<Address> resolve_numeric(const config::Endpoint& endpoint) {
  std::vector<Address> addresses;
  look_up(endpoint, AI_NUMERICHOST, addresses);
  return addresses;
}

}  // namespace allsum::net
