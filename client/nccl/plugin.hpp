// What the net and CollNet tables share: the settings, the devices and registered memory.
#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <vector>

#include "client/nccl/abi.hpp"
#include "client/nccl/devices.hpp"
#include "client/nccl/report.hpp"
#include "client/nccl/settings.hpp"

namespace allsum::nccl {

constexpr const char* kPluginName = "allsum";

// Made by the first get() that succeeds and never changed or freed, since NCCL keeps pointers into it.
struct Plugin {
  static const Plugin& get();
  const Device& device(int index) const;

  NetSettings settings;
  std::vector<Device> devices;
  bool remakes_splits;
};

// Host memory needs no registering. This only remembers which bytes NCCL is about to free at deregMr.
struct MemoryRegion {
  const std::byte* data;
  size_t bytes;
};

// Functions that the net and CollNet tables both use.
template <class Properties>
abi::Result get_properties(int index, Properties* properties) {
  return guarded([&] {
    const Device& device = Plugin::get().device(index);
    *properties = {.name = device.name.c_str(),
                   .pci_path = device.pci_path.empty() ? nullptr : device.pci_path.c_str(),
                   .guid = static_cast<uint64_t>(index),
                   .pointer_support = abi::kHostPointer,
                   .speed = device.speed,
                   .max_comms = 65536,
                   .max_receives = 1};
    if constexpr (!std::is_same_v<Properties, abi::PropertiesV7>) {
      properties->merged_count = 1;
      properties->merged[0] = index;
      properties->max_p2p_bytes = properties->max_collective_bytes = kMaxMessageBytes;
      properties->max_multi_request_size = 1;
      properties->rail = properties->plane = -1;
    }
  });
}

// Version 7 narrows the size to int, though CollNet's shared buffer can pass 2 GiB.
template <class Size>
abi::Result reg_mr(void* /*comm*/, void* data, Size bytes, int pointer_type, void** region) {
  return guarded([&] {
    if (pointer_type != abi::kHostPointer) throw std::invalid_argument("only host memory can be registered");
    // Never null, or NCCL would free the memory without calling deregMr.
    *region =
        new MemoryRegion{static_cast<const std::byte*>(data), static_cast<std::make_unsigned_t<Size>>(bytes)};
  });
}

template <class T>
abi::Result destroy(void* object) {
  delete static_cast<T*>(object);
  return abi::Result::kSuccess;
}

template <class T>
abi::Result close_and_destroy(void* comm) {
  const std::unique_ptr<T> owned(static_cast<T*>(comm));
  return guarded([&] {
    if (owned) owned->close();
  });
}

}  // namespace allsum::nccl
