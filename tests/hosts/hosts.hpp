// Jobs whose ranks share hosts. A placement has a letter for each rank's host, as in "aabb".
#pragma once

#include "tests/faults/fixtures.hpp"

namespace allsum::test {

inline Hosts hosts_of(std::string_view placement) {
  Hosts hosts;
  for (const char letter : placement) hosts.emplace_back(1, letter);
  return hosts;
}

struct CombiningJob {
  CombiningJob(std::string_view placement, int reducers, Environment settings = {})
      : environment(with_shared_memory(std::move(settings))),
        hosts(hosts_of(placement)),
        pool(reducers),
        ranks(pool.servers(), static_cast<int>(hosts.size()), [this](Options& options) {
          options.host_id = hosts[options.rank].c_str();
          options.timeout_seconds = getenv("ALLSUM_TIMEOUT") != nullptr ? 0 : 60;
          options.join_timeout_seconds = 60;
        }) {}

  static Environment with_shared_memory(Environment settings) {
    settings.insert({{"ALLSUM_SHARED_MEMORY", "1"}, {"ALLSUM_CHUNK", "32K"}});
    return settings;
  }

  InputTable table(proto::Dtype dtype = proto::Dtype::kFloat32, proto::Op op = proto::Op::kSum) const {
    return InputTable(hosts.size(), dtype, op, hosts);
  }
  // Throws unless every rank gets the right values.
  void check(const InputTable& values, const Shape& shape) { CallOnAllRanks(ranks, values, shape).finish(); }

  ScopedEnvironment environment;
  Hosts hosts;
  Warnings warnings;
  Pool pool;
  Ranks ranks;
};

}  // namespace allsum::test
