#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "common/config/endpoint.hpp"

namespace allsum::net {

// An IPv4 or IPv6 socket address.
struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

config::Endpoint to_endpoint(const Address& address);
std::string to_string(const Address& address);
bool is_loopback(const Address& address);

// May block for as long as the system's resolver takes. Throws std::runtime_error if nothing is found.
std::vector<Address> resolve(const config::Endpoint& endpoint);
// Never blocks; gives nothing if the host is a name.
std::vector<Address> resolve_numeric(const config::Endpoint& endpoint);

}  // namespace allsum::net
