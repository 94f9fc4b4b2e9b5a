#include "common/host/host_id.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <fstream>

#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "proto/checksum.hpp"

namespace allsum::host {

std::string this_host() {
  if (auto id = config::variable("NCCL_HOSTID")) return *id;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return cat(name.data(), " ", boot);
}

uint64_t id_of(const std::string& host) { return proto::digest(host); }

uint64_t place_on(uint64_t host) {
  struct stat status{};
  return id_of(cat(host, " ", stat("/proc/self/ns/net", &status) == 0 ? status.st_ino : 0));
}

std::string name_of_this_place() {
  return "h" + to_hex(std::bit_cast<std::array<uint8_t, sizeof(uint64_t)>>(place_on(id_of(this_host()))));
}

}  // namespace allsum::host
