#include "client/nccl/collnet/pool_settings.hpp"

#include <sstream>

#include "client/nccl/collnet/channels.hpp"
#include "common/config/values.hpp"

namespace allsum::nccl {

// Entries between semicolons, each "[FUNCTION:][^]ALGORITHM,...". The last one that applies wins.
AlgoChoice parse_algo(std::string_view text) {
  AlgoChoice choice = AlgoChoice::kAllows;
  std::istringstream entries(config::lower_case(text));
  for (std::string entry; std::getline(entries, entry, ';');) {
    if (const size_t colon = entry.find(':'); colon != std::string::npos) {
      if (config::trim(entry.substr(0, colon)) != "allreduce") continue;
      entry.erase(0, colon + 1);
    }
    std::string names(config::trim(entry));
    if (names.empty()) continue;
    const bool inverted = names.starts_with('^');
    std::ranges::replace_if(names, [](char c) { return c == ',' || c == '^'; }, ' ');
    const auto allows = [&](const char* name) { return config::has_word(names, name) != inverted; };
    choice = !allows("collnetchain") && !allows("collnetdirect") && !allows("nvls") ? AlgoChoice::kExcludes
             : allows("ring") || allows("tree") || allows("nvlstree")               ? AlgoChoice::kAllows
                                                                                    : AlgoChoice::kForces;
  }
  return choice;
}

PoolSettings read_pool_settings() {
  const std::vector<config::Endpoint> pool = config::pool_from_environment();
  const auto algo = config::variable("NCCL_ALGO");
  const auto least_bytes =
      static_cast<uint32_t>(std::min<uint64_t>(kSettings.nccl_min_bytes.read(), UINT32_MAX));
  PoolSettings settings{.has_pool = !pool.empty(),
                        .tuning = {least_bytes, algo ? parse_algo(*algo) : AlgoChoice::kUnset,
                                   least_channels(), kSettings.wire.read()},
                        .wait = kSettings.nccl_pool_wait.read()};
  if (std::ranges::all_of(pool, [](const config::Endpoint& e) { return e.host == "127.0.0.1"; })) {
    for (const config::Endpoint& reducer : pool) settings.loopback_mark += reducer.port;
  }
  return settings;
}

}  // namespace allsum::nccl
