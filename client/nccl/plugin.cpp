#include "client/nccl/plugin.hpp"

#include <allsum/allsum.h>

#include <optional>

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
