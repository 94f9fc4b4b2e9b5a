// A host is identified as NCCL identifies it, so that both group the ranks alike. A launcher's variables are
// never asked, since they describe the launch and not the machine.
#pragma once

#include <cstdint>
#include <string>

namespace allsum::host {

// NCCL_HOSTID, or else the host's name and boot id.
std::string this_host();
uint64_t id_of(const std::string& host);
// A host's id and this process's network namespace. Processes with the same share a loopback, and can pass
// each other descriptors.
uint64_t place_on(uint64_t host);
// This process's place as "h" and 16 hex digits, which can stand for the host in an address.
std::string name_of_this_place();

}  // namespace allsum::host
