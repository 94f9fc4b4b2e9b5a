// What this process may really use, which in a container is less than the machine has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

namespace allsum::config {

// `root` stands for "/" when the cgroup files are read.
size_t usable_cpus(const std::filesystem::path& root = "/");
uint64_t usable_memory(const std::filesystem::path& root = "/");

}  // namespace allsum::config
