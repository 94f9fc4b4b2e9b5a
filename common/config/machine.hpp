// What this process may really use, which in a container is less than the machine has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

namespace allsum::config {

// `root` stands for "/" when the cgroup files are read.
size_t usable_cpus(const std::filesystem::path& root = "/");
// For a reducer that leaves most of its host to the workers there.
size_t cpus_beside_workers();
// For one of `ranks` on the host. A CPU set may be that rank's alone, while a quota is shared.
size_t share_of_cpus(size_t ranks, const std::filesystem::path& root = "/");
uint64_t usable_memory(const std::filesystem::path& root = "/");

// Raises the soft limit on open files as far as it may go, and gives it.
size_t raise_descriptor_limit();
// The soft one.
size_t descriptor_limit();

}  // namespace allsum::config
