#include <allsum/allsum.h>
#include <dlfcn.h>
#include <strings.h>

#include <filesystem>
#include <fstream>

#include "client/cli/command.hpp"
#include "client/cli/launch/launch.hpp"
#include "common/base/text.hpp"
#include "common/config/environment.hpp"

namespace allsum::cli {
namespace {

constexpr const char* kPluginFile = "libnccl-net-allsum.so";

// The plugin is beside liballsum in a build tree, an install and a wheel alike.
std::optional<std::string> plugin_folder() {
  Dl_info library{};
  if (dladdr(allsum_version(), &library) == 0) return std::nullopt;
  std::error_code missing;
  const auto folder = std::filesystem::canonical(library.dli_fname, missing).parent_path();
  if (missing || !std::filesystem::exists(folder / kPluginFile, missing)) return std::nullopt;
  return folder.string();
}

// The user's value of an NCCL variable, from the environment or NCCL's configuration files. The environment
// overrides those files, so a variable that we set would hide the user's line there.
std::optional<std::string> users_value(const std::string& name) {
  if (auto value = config::variable(name.c_str())) return value;
  const std::string own_file =
      config::variable("NCCL_CONF_FILE").value_or(config::variable("HOME").value_or("") + "/.nccl.conf");
  for (const std::string& path : {own_file, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(name + "=")) return std::string(config::trim(line.substr(name.size() + 1)));
    }
  }
  return std::nullopt;
}

// Takes a network's name, or a list of plugins by name or path, of which NCCL prefers the first.
bool names_allsum(const std::string& value) {
  const std::string first = std::filesystem::path(value.substr(0, value.find(','))).filename();
  return strcasecmp(first.c_str(), "allsum") == 0 || first == kPluginFile;
}

}  // namespace

Variables nccl_variables() {
  const auto folder = plugin_folder();
  if (!folder) {
    say(cat(kPluginFile, " is not beside liballsum, so NCCL will not use allsum's plugin"));
    return {};
  }
  for (const char* name : {"NCCL_NET", "NCCL_NET_PLUGIN"}) {
    if (const auto value = users_value(name); value && !names_allsum(*value)) {
      say(cat(name, " is ", quote(*value), ", so NCCL will not use allsum's plugin"));
      return {};
    }
  }
  Variables variables = {{"NCCL_NET_PLUGIN", "allsum"},      {"NCCL_NET", "allsum"},
                         {"NCCL_NET_PLUGIN_REF_COUNT", "1"}, {"NCCL_COLLNET_ENABLE", "1"},
                         {"NCCL_TUNER_PLUGIN", kPluginFile}, {"NCCL_DEBUG", "WARN"}};
  std::erase_if(variables, [](const auto& entry) { return users_value(entry.first).has_value(); });
  // Our folder goes last, so that the user's folders still win. An empty entry would mean the current folder.
  const auto path = config::variable("LD_LIBRARY_PATH");
  variables["LD_LIBRARY_PATH"] = path ? cat(*path, ":", *folder) : *folder;
  return variables;
}

}  // namespace allsum::cli
