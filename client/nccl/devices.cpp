#include "client/nccl/devices.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <system_error>

#include "client/nccl/report.hpp"
#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/values.hpp"

namespace allsum::nccl {
namespace {

constexpr size_t kMaxDevices = 16;

using Filter = std::function<bool(const ifaddrs&)>;

int wanted_family() {
  const auto family = config::variable("NCCL_SOCKET_FAMILY");
  if (family == "AF_INET") return AF_INET;
  if (family == "AF_INET6") return AF_INET6;
  return AF_UNSPEC;  // as in NCCL, whose own sockets should use the same interfaces as ours
}

// Prefixes between commas. A leading ^ inverts the list, and then = asks for whole names.
bool matches(std::string_view list, std::string_view name) {
  const bool inverted = list.starts_with('^');
  if (inverted) list.remove_prefix(1);
  const bool whole = list.starts_with('=');
  if (whole) list.remove_prefix(1);
  while (!list.empty()) {
    const std::string_view item = list.substr(0, list.find(','));
    list.remove_prefix(std::min(list.size(), item.size() + 1));
    const std::string_view word = config::trim(item.substr(0, item.find(':')));
    if (!word.empty() && (whole ? name == word : name.starts_with(word))) return !inverted;
  }
  return inverted;
}

Filter named(const std::string& list) {
  return [list](const ifaddrs& entry) { return matches(list, entry.ifa_name); };
}

bool in_subnet(const ifaddrs& entry, const net::Address& other) {
  if (entry.ifa_netmask == nullptr || entry.ifa_addr->sa_family != other.storage.ss_family) return false;
  const auto ours = host_bytes(entry.ifa_addr);
  const auto theirs = host_bytes(other.get());
  const auto mask = host_bytes(entry.ifa_netmask);
  for (size_t i = 0; i < ours.size(); ++i) {
    if (((ours[i] ^ theirs[i]) & mask[i]) != 0) return false;
  }
  return true;
}

bool reaches_comm_id(const ifaddrs& entry) {
  const auto id = config::variable("NCCL_COMM_ID");
  if (!id) return false;
  try {
    return in_subnet(entry, net::resolve(config::parse_endpoint("NCCL_COMM_ID", *id)).front());
  } catch (const std::exception&) {
    return false;  // it is only a hint here, and NCCL reports a bad one itself
  }
}

Device describe(const ifaddrs& entry) {
  Device device{.name = entry.ifa_name};
  device.address.size = entry.ifa_addr->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(&device.address.storage, entry.ifa_addr, device.address.size);
  const std::string folder = "/sys/class/net/" + device.name.substr(0, device.name.find(':'));
  std::error_code no_such_link;
  device.pci_path = std::filesystem::canonical(folder + "/device", no_such_link);
  std::ifstream(folder + "/speed") >> device.speed;
  device.speed = std::max(device.speed, 0);
  return device;
}

std::vector<Device> select(const ifaddrs* entries, const Filter& filter) {
  const int wanted = wanted_family();
  std::vector<Device> devices;
  for (const ifaddrs* entry = entries; entry != nullptr && devices.size() < kMaxDevices;
       entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_RUNNING) == 0) continue;
    const int family = entry->ifa_addr->sa_family;
    if ((family != AF_INET && family != AF_INET6) || (wanted != AF_UNSPEC && family != wanted)) continue;
    // An interface's first address is its best: the system lists IPv4, then global IPv6, then link-local.
    const bool seen =
        std::ranges::any_of(devices, [&](const Device& d) { return d.name == entry->ifa_name; });
    if (!seen && filter(*entry)) devices.push_back(describe(*entry));
  }
  return devices;
}

}  // namespace

std::vector<Device> find_devices() {
  ifaddrs* entries = nullptr;
  if (getifaddrs(&entries) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot list the network interfaces");
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(entries, freeifaddrs);

  const auto list = config::variable("NCCL_SOCKET_IFNAME");
  const std::vector<Filter> preferences =
      list ? std::vector{named(*list)}
           : std::vector{named("ib"), Filter(reaches_comm_id), named("^docker,lo,virbr"), named("docker"),
                         named("lo"), named("virbr")};
  for (const Filter& filter : preferences) {
    if (auto devices = select(entries, filter); !devices.empty()) return devices;
  }
  throw NcclError(
      abi::Result::kInvalidUsage,
      cat("no running interface has an address that fits NCCL_SOCKET_IFNAME=", quote(list.value_or("")),
          " and NCCL_SOCKET_FAMILY=", quote(config::variable("NCCL_SOCKET_FAMILY").value_or(""))));
}

}  // namespace allsum::nccl
