#include "client/nccl/plugin.hpp"

#include <allsum/allsum.h>

#include <optional>

#include "client/nccl/report.hpp"
#include "common/base/text.hpp"
#include "common/config/per_process.hpp"

namespace allsum::nccl {
namespace {

constexpr int kAssumedSpeed = 10'000;

constinit config::PerProcess<std::optional<Plugin>> process_plugin;

Plugin load() {
  // liballsum keeps the list of names that it has warned of, so a communicator made later repeats none.
  allsum_warn_of_unknown_variables();
  Plugin plugin{read_net_settings(), find_devices()};
  for (Device& device : plugin.devices) {
    if (plugin.settings.speed != 0) device.speed = plugin.settings.speed;
    const char* remark = device.speed == 0 ? " (assumed; ALLSUM_NET_SPEED sets it)" : "";
    if (device.speed == 0) device.speed = kAssumedSpeed;
    log_info(cat("using ", printable(device.name), " at ", net::to_endpoint(device.address).host, ", ",
                 device.speed, " Mbit/s", remark));
  }
  return plugin;
}

template <class Properties>
Properties common_properties(int index) {
  const Device& device = Plugin::get().device(index);
  return {.name = device.name.c_str(),
          .pci_path = device.pci_path.empty() ? nullptr : device.pci_path.c_str(),
          .guid = static_cast<uint64_t>(index),
          .pointer_support = abi::kHostPointer,
          .speed = device.speed,
          .max_comms = 65536,
          .max_receives = 1};
}

template <class Properties>
Properties properties_with_limits(int index) {
  auto properties = common_properties<Properties>(index);
  properties.merged_count = 1;
  properties.merged[0] = index;
  properties.max_p2p_bytes = kMaxMessageBytes;
  properties.max_collective_bytes = kMaxMessageBytes;
  properties.max_multi_request_size = 1;
  properties.rail = properties.plane = -1;
  return properties;
}

}  // namespace

const Plugin& Plugin::get() {
  const auto plugin = process_plugin.lock();
  if (!*plugin) *plugin = load();
  return **plugin;
}

const Device& Plugin::device(int index) const {
  if (index < 0 || static_cast<size_t>(index) >= devices.size()) {
    throw std::invalid_argument(cat("there is no device ", index, " among ", devices.size()));
  }
  return devices[static_cast<size_t>(index)];
}

abi::Result get_properties_v7(int device, abi::PropertiesV7* properties) {
  return guarded([&] { *properties = common_properties<abi::PropertiesV7>(device); });
}

abi::Result get_properties_v11(int device, abi::PropertiesV11* properties) {
  return guarded([&] { *properties = properties_with_limits<abi::PropertiesV11>(device); });
}

abi::Result get_properties_v12(int device, abi::PropertiesV12* properties) {
  return guarded([&] { *properties = properties_with_limits<abi::PropertiesV12>(device); });
}

abi::Result reg_mr_v7(void* comm, void* data, int bytes, int pointer_type, void** region) {
  // NCCL narrows the size to int, and CollNet's shared buffer can pass 2 GiB.
  return reg_mr_v11(comm, data, static_cast<unsigned>(bytes), pointer_type, region);
}

abi::Result reg_mr_v11(void* /*comm*/, void* data, size_t bytes, int pointer_type, void** region) {
  return guarded([&] {
    if (pointer_type != abi::kHostPointer) throw std::invalid_argument("only host memory can be registered");
    // Never null, or NCCL would free the memory without calling deregMr.
    *region = new MemoryRegion{static_cast<const std::byte*>(data), bytes};
  });
}

}  // namespace allsum::nccl
