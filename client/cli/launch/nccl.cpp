#include <allsum/allsum.h>
#include <dlfcn.h>
#include <strings.h>

#include <filesystem>
#include <fstream>

#include "client/cli/command.hpp"
#include "client/cli/launch/launch.hpp"
#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/settings.hpp"

namespace allsum::cli {
namespace {

constexpr const char* kPluginFile = "libnccl-net-allsum.so";
constexpr const char* kSplitFile = "libnccl-split-allsum.so";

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

// Ours goes last, so that the user's entries still win. An empty entry of a path would mean the current
// folder.
std::string appended_to(const char* name, const std::string& entry) {
  const auto list = config::variable(name);
  return list ? cat(*list, ":", entry) : entry;
}

void preload_split_library(const std::string& folder, Variables& variables) {
  // LD_PRELOAD cannot quote a space, and then the loader has to search.
  const bool is_plain = folder.find(' ') == std::string::npos;
  variables["LD_PRELOAD"] = appended_to("LD_PRELOAD", is_plain ? cat(folder, "/", kSplitFile) : kSplitFile);
  // AddressSanitizer otherwise refuses to start behind any preloaded library.
  variables["ASAN_OPTIONS"] = appended_to("ASAN_OPTIONS", "verify_asan_link_order=0");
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
  // NCCL then leaves CollNet out on two nodes, where the plugin could only decline and NCCL would warn of
  // that.
  if (!users_value("NCCL_ALGO")) variables["NCCL_COLLNET_NODE_THRESHOLD"] = "3";
  std::erase_if(variables, [](const auto& entry) { return users_value(entry.first).has_value(); });
  variables["LD_LIBRARY_PATH"] = appended_to("LD_LIBRARY_PATH", *folder);
  if (config::kSettings.nccl_split.read()) preload_split_library(*folder, variables);
  return variables;
}

}  // namespace allsum::cli
