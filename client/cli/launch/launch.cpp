#include "client/cli/launch/launch.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "client/cli/command.hpp"
#include "common/base/random.hpp"
#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/machine.hpp"
#include "common/config/settings.hpp"
#include "common/net/socket.hpp"

namespace allsum::cli {
namespace {

using config::kSettings;

constexpr int kDefaultReducers = 2;
constexpr const char* kLoopback = "127.0.0.1";

template <size_t kBytes>
std::string random_hex() {
  return to_hex(random_value<std::array<uint8_t, kBytes>>());
}

std::vector<std::string> start_reducers(Supervisor& supervisor, int count, const config::Endpoint& address,
                                        size_t threads, Variables variables) {
  variables["CLUSTER_SPEC"] = variables["TF_CONFIG"] = std::nullopt;
  return supervisor.start_reducers(
      count,
      {server_program(), "--listen", to_string(address), "--threads", cat(threads), "--log-level", "warning"},
      variables);
}

// Any user of the machine can connect to loopback, so the pool gets a token. It is passed in the environment,
// since they can also read command lines.
Variables start_pool(Supervisor& supervisor, int reducers) {
  Variables variables = {{kSettings.token.name, random_hex<16>()}, {kSettings.token_file.name, std::nullopt}};
  // The workers share these cores.
  const size_t threads = std::clamp<size_t>(config::usable_cpus() / 2 / reducers, 1, 4);
  std::string servers;
  for (const std::string& address : start_reducers(supervisor, reducers, {kLoopback, 0}, threads, variables))
    servers += cat(servers.empty() ? "" : ",", address);
  variables[kSettings.servers.name] = servers;
  return variables;
}

uint16_t free_port() {
  const net::Fd listener = net::listen_on(net::resolve_numeric({kLoopback, 0}).at(0));
  return net::to_endpoint(net::local_address(listener)).port;
}

void start_ranks(Supervisor& supervisor, const Launch& job, Variables variables) {
  if (!job.machine) {
    variables[kSettings.job.name] = cat(kSettings.job.text().value_or("run"), "-", random_hex<6>());
    variables["MASTER_ADDR"] = kLoopback;
    variables["MASTER_PORT"] = cat(free_port());
  }
  const config::Placement machine = job.machine.value_or(config::Placement{0, 1});
  variables["WORLD_SIZE"] = cat(machine.world_size * *job.ranks);
  variables["LOCAL_WORLD_SIZE"] = cat(*job.ranks);
  for (int local = 0; local < *job.ranks; ++local) {
    const int rank = machine.rank * *job.ranks + local;
    variables["RANK"] = cat(rank);
    variables["LOCAL_RANK"] = cat(local);
    supervisor.start_worker(cat("rank ", rank), variables, job.body);
  }
}

}  // namespace

std::string server_program() {
  std::string server = std::filesystem::read_symlink("/proc/self/exe").replace_filename("allsum-server");
  if (access(server.c_str(), X_OK) != 0) throw CannotExecute(server, errno);
  return server;
}

int local_rank() {
  for (const char* name : {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
    if (const auto text = config::variable(name))
      return static_cast<int>(config::parse_integer(name, *text, 0, proto::kMaxRanks - 1));
  }
  return 0;
}

bool pool_is_named() {
  if (config::pool_from_environment().empty()) return false;
  config::token_from_environment();
  return true;
}

int launch(const Launch& job) {
  // Checked here, so that a mistake is reported once and not by every rank.
  const bool own_pool = !pool_is_named() && !job.machine;
  kSettings.timeout.read();
  if (!own_pool && job.reducers) {
    say(job.machine ? "--reducers has no effect, since the job's description gives its pool"
                    : "--reducers has no effect, since a pool is named already");
  }
  std::vector<config::Endpoint> colocated;
  for (const config::Endpoint& entry : job.colocated) {
    // Another launcher may run this command once for each local rank. Only one may start the reducers.
    if (local_rank() == 0) colocated.push_back(listening_address(entry));
  }

  return Supervisor::run([&](Supervisor& supervisor) {
    Variables variables = job.variables;
    if (own_pool) variables.merge(start_pool(supervisor, job.reducers.value_or(kDefaultReducers)));
    for (const config::Endpoint& address : colocated)
      start_reducers(supervisor, 1, address, std::clamp<size_t>(config::usable_cpus() / 4, 1, 16), {});
    if (job.ranks) {
      start_ranks(supervisor, job, variables);
    } else {
      // A job on a shared pool gets no name here: it may span machines, and only its launcher can give all of
      // them the same one.
      if (own_pool && !kSettings.job.text()) variables[kSettings.job.name] = "run-" + random_hex<6>();
      supervisor.start_worker("", variables, job.body);
    }
    return supervisor.finish(job.grace);
  });
}

}  // namespace allsum::cli
