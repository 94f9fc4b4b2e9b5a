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
  Plugin plugin{read_net_settings(), find_devices(), kSettings.nccl_split.read()};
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

}  // namespace allsum::nccl
