#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <thread>

#include "client/cli/command.hpp"
#include "client/cli/launch/launch.hpp"
#include "client/cli/status/query.hpp"
#include "common/config/environment.hpp"
#include "common/config/settings.hpp"
#include "common/net/address.hpp"
#include "common/net/clock.hpp"
#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

using namespace std::chrono_literals;
using config::ClusterSpec;
using config::kSettings;
using config::variable;

// How long to wait for more reducers once some have answered. It is short, since other workers may already be
// waiting for this one and a reducer may be gone for good.
constexpr Duration kLateReducerWait = 60s;

void set(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

void set_default(const char* name, const std::string& value) {
  if (!variable(name)) set(name, value);
}

void set_rank_variables(const ClusterSpec& cluster) {
  // Under torchrun these are already right, and count processes instead of replicas.
  if (variable("TORCHELASTIC_RUN_ID")) return;
  const config::Endpoint& primary = cluster.workers.front();
  // Google does not say whether its own values count the reducers' replicas.
  set("WORLD_SIZE", cat(cluster.workers.size()));
  set("RANK", cat(cluster.index));
  set_default("MASTER_ADDR", cluster.workers.size() > 1 ? primary.host : "127.0.0.1");
  set_default("MASTER_PORT", cat(primary.port));
  // torchrun's flags default to these.
  set_default("PET_NNODES", cat(cluster.workers.size()));
  set_default("PET_NODE_RANK", cat(cluster.index));
  set_default("PET_MASTER_ADDR", *variable("MASTER_ADDR"));
  set_default("PET_MASTER_PORT", *variable("MASTER_PORT"));
}

void set_pool_variables(const ClusterSpec& cluster, const std::vector<config::Endpoint>& pool) {
  set_default(kSettings.job.name, job_name(cluster));
  if (pool.empty()) return;
  // A pool that the user has named is no part of this job, and could not derive its token.
  const bool derives = !kSettings.servers.text() && config::token_from_environment().empty();
  if (derives) set(kSettings.token.name, derived_token(cluster));
  std::string servers;
  for (const config::Endpoint& reducer : pool) servers += cat(servers.empty() ? "" : ",", to_string(reducer));
  set(kSettings.servers.name, servers);
}

// Why the name does not resolve; empty if it does.
std::string lookup_error(const config::Endpoint& endpoint) {
  try {
    net::resolve(endpoint);
    return {};
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

// Removes the reducers that answer from `missing`, and describes the error of the first one that is left.
std::string drop_answering_reducers(std::vector<config::Endpoint>& missing, Duration limit) {
  const std::vector<StatusReply> answers = query_status(missing, read_credentials(), limit);
  std::vector<config::Endpoint> rest;
  std::string trouble;
  for (const StatusReply& answer : answers) {
    if (answer.refused) {
      throw std::runtime_error(cat("reducer ", answer.address, " refused: ", answer.error,
                                   "; all worker pools need the same version, and the same token or none"));
    }
    const auto serves_entry = [&](const StatusReply& other) {
      return other.entry == answer.entry && other.snapshot;
    };
    if (std::ranges::any_of(answers, serves_entry) || (!rest.empty() && rest.back() == missing[answer.entry]))
      continue;
    if (rest.empty()) trouble = cat("reducer ", answer.address, " (", answer.error, ")");
    rest.push_back(missing[answer.entry]);
  }
  missing = rest;
  return rest.size() > 1 ? cat(trouble, " and ", rest.size() - 1, " more") : trouble;
}

// Waits until the primary's name resolves and all of `pool` answers. It may leave threads behind, so it is
// only for a process that is about to exec.
void wait_for_replicas(const ClusterSpec& cluster, const std::vector<config::Endpoint>& pool) {
  const Duration limit = kSettings.timeout.read();
  const bool logs = config::local_rank() == 0;
  std::vector<config::Endpoint> missing = pool;
  const Time start = net::now();
  Time last_arrival = start;
  for (Time next_log = start;; std::this_thread::sleep_for(500ms)) {
    const size_t were_missing = missing.size();
    const std::string reducers = drop_answering_reducers(missing, std::min<Duration>(limit, 10s));
    const std::string primary = cluster.workers.size() > 1 ? lookup_error(cluster.workers.front()) : "";
    if (reducers.empty() && primary.empty()) return;
    const std::string awaited = primary.empty() ? reducers : cat("the primary (", primary, ")");

    const Time now = net::now();
    if (missing.size() < were_missing) last_arrival = now;
    if (now - start >= limit && !primary.empty()) {
      throw std::runtime_error(cat("waited ", format_seconds(limit), " (ALLSUM_TIMEOUT) for ", awaited));
    }
    // PyTorch and NCCL can run with no reducer at all, but NCCL may then keep to its ring, so the first
    // reducer is worth a longer wait.
    const Duration patience = missing.size() < pool.size() ? std::min(limit / 10, kLateReducerWait) : limit;
    if (primary.empty() && now - last_arrival >= patience) {
      if (logs) say(cat("starting without ", awaited, "; reducers that come later are taken in"));
      return;
    }
    if (logs && now >= next_log) {
      say("waiting for " + awaited, Severity::kInfo);
      next_log = now + 30s;
    }
  }
}

}  // namespace

void set_up_replica(const ClusterSpec& cluster, bool colocate, const std::vector<std::string>& program,
                    Launch& job) {
  if (cluster.role == ClusterSpec::Role::kReducer) execute({server_program()});
  if (const auto tf_config = variable("TF_CONFIG")) set("TF_CONFIG", config::without_reducers(*tf_config));
  if (cluster.role == ClusterSpec::Role::kEvaluator) {
    say("this replica is an evaluator, and takes no part in the all-reduce", Severity::kInfo);
    execute(program);
  }
  require(job.ranks.value_or(0) * cluster.workers.size() <= proto::kMaxRanks, cluster.workers.size(),
          " workers with -n ", job.ranks.value_or(0), " make more than ", proto::kMaxRanks, " ranks");
  set_rank_variables(cluster);
  job.machine = {static_cast<int>(cluster.index), static_cast<int>(cluster.workers.size())};

  // Only dedicated reducers are waited for. A colocated one starts before its machine's ranks, and the job
  // waits for those anyway.
  const auto dedicated = kSettings.servers.text() ? config::pool_from_environment() : cluster.reducers;
  std::vector<config::Endpoint> pool = dedicated;
  if (colocate) {
    for (const config::Endpoint& worker : cluster.workers)
      pool.push_back({cluster.workers.size() > 1 ? worker.host : "127.0.0.1", proto::kDefaultPort});
    job.colocated = {pool[dedicated.size() + cluster.index]};
  }
  set_pool_variables(cluster, pool);

  const std::string place =
      cat("worker ", cluster.index, " of ", cluster.workers.size(), ", by ", cluster.source);
  say(pool.empty() ? place + "; the job has no reducers (worker pool 2), so NCCL runs with Fast Socket alone"
                   : cat(place, "; the reducers are ", kSettings.servers.text()->substr(0, 1000)),
      Severity::kInfo);
  job.body = [cluster, dedicated, program]() -> int {
    wait_for_replicas(cluster, dedicated);
    execute(program);
  };
}

}  // namespace allsum::cli
