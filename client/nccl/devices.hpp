// The network interfaces that NCCL sees as devices. Net and CollNet must report the same list.
#pragma once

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

// Chooses as NCCL does, from NCCL_SOCKET_IFNAME, NCCL_SOCKET_FAMILY and NCCL_COMM_ID. Throws if none is left.
std::vector<Device> find_devices();

}  // namespace allsum::nccl
