// A host is identified as NCCL identifies it, so that both group the ranks alike. A launcher's variables are
// never asked, since they describe the launch and not the machine.
#pragma once

#include <cstdint>
#include <string>

namespace allsum::host {

// NCCL_HOSTID, or else the host's name and boot id.
std::string this_host();
uint64_t id_of(const std::string& host);
// "h" and 16 hex digits, which can stand for the host in an address.
std::string name_of(uint64_t id);

// Differs between containers of one host that cannot pass each other descriptors.
uint64_t network_namespace();

}  // namespace allsum::host
