// The network interfaces that NCCL sees as devices. Net and CollNet must report the same list.
#pragma once

#include <netinet/in.h>

#include <span>
#include <string>
#include <vector>

#include "common/net/address.hpp"

namespace allsum::nccl {

struct Device {
  std::string name;
  std::string pci_path;  // empty for a virtual interface
  net::Address address;
  int speed = 0;  // Mbit/s; 0 if the interface does not say
};

inline std::span<const uint8_t> host_bytes(const sockaddr* address) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(address);
  if (address->sa_family == AF_INET) return {bytes + offsetof(sockaddr_in, sin_addr), sizeof(in_addr)};
  return {bytes + offsetof(sockaddr_in6, sin6_addr), sizeof(in6_addr)};
}

// Chooses as NCCL does, from NCCL_SOCKET_IFNAME, NCCL_SOCKET_FAMILY and NCCL_COMM_ID. Throws if none is left.
std::vector<Device> find_devices();

}  // namespace allsum::nccl
