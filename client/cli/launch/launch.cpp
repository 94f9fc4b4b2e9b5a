#include "client/cli/launch/launch.hpp"

#include <allsum/allsum.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "client/cli/command.hpp"
#include "common/base/random.hpp"
#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/machine.hpp"
#include "common/config/own_reducer.hpp"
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

std::vector<std::string> start_reducers(Supervisor& supervisor, int count, std::vector<std::string> flags,
                                        Variables variables) {
  variables["CLUSTER_SPEC"] = variables["TF_CONFIG"] = std::nullopt;
  flags.insert(flags.begin(), {server_program(), "--log-level", "warning"});
  return supervisor.start_reducers(count, flags, variables);
}

// A job on a private pool needs no token of the user's, so a bad one does not stop it.
std::string readable_token() {
  try {
    return config::token_from_environment();
  } catch (const std::invalid_argument&) {
    return {};
  }
}

// Any user of the machine can connect to loopback, so the pool gets a token. It is passed in the environment,
// since they can also read command lines.
Variables start_pool(Supervisor& supervisor, int reducers) {
  Variables variables = {{kSettings.token.name, config::make_private_token(readable_token())},
                         {kSettings.token_file.name, std::nullopt}};
  // The workers share these cores.
  const size_t threads = std::clamp<size_t>(config::usable_cpus() / 2 / reducers, 1, 4);
  std::string servers;
  for (const std::string& address : start_reducers(
           supervisor, reducers, {"--listen", cat(kLoopback, ":0"), "--threads", cat(threads)}, variables))
    servers += cat(servers.empty() ? "" : ",", address);
  variables[kSettings.servers.name] = variables[kSettings.private_pool.name] = servers;
  return variables;
}

// Gives the value of ALLSUM_OWN_REDUCER_AT. The job can do without, so a failure is only a warning.
std::optional<std::string> start_own_reducer(Supervisor& supervisor) {
  try {
    const std::string report = start_reducers(supervisor, 1, {"--own"}, {}).at(0);
    const proto::OwnReducer own = config::parse_own_reducers("allsum-server's report", report).at(0);
    return cat(own.secret, "@", allsum_host_id(), ":", own.port);
  } catch (const std::exception& error) {
    say(cat("this host runs no reducer of its own: ", error.what()));
    return std::nullopt;
  }
}

// Without a pool nothing could announce it. The PyTorch backend then starts its own, and has torch's store
// for that. If a launcher runs this command once for each rank, each starts one: a single one for the host
// would end with its rank, and no communicator without that rank would learn of it.
bool needs_own_reducer(const Launch& job) {
  const std::optional<std::string> servers = kSettings.servers.text();
  return kSettings.own_reducer.read() && job.may_span_hosts && job.colocated.empty() && servers &&
         !config::is_private_pool(*servers);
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

bool pool_is_named() {
  if (config::pool_from_environment().empty()) return false;
  config::token_from_environment();
  return true;
}

int launch(const Launch& job) {
  // Checked here, so that a mistake is reported once and not by every rank.
  const bool own_pool = !pool_is_named() && !job.machine && job.reducers != 0;
  const bool has_own_reducer = needs_own_reducer(job);
  kSettings.timeout.read();
  if (!own_pool && job.reducers > 0) {
    say(job.machine ? "--reducers has no effect, since the job's description gives its pool"
                    : "--reducers has no effect, since a pool is named already");
  }
  std::vector<config::Endpoint> colocated;
  for (const config::Endpoint& entry : job.colocated) {
    // Another launcher may run this command once for each local rank. Only one may start the reducers.
    if (config::local_rank() == 0) colocated.push_back(listening_address(entry));
  }

  return Supervisor::run(job.after_failure, [&](Supervisor& supervisor) {
    Variables variables = job.variables;
    if (own_pool) variables.merge(start_pool(supervisor, job.reducers.value_or(kDefaultReducers)));
    for (const config::Endpoint& address : colocated)
      start_reducers(supervisor, 1,
                     {"--listen", to_string(address), "--threads", cat(config::cpus_beside_workers())}, {});
    if (!job.colocated.empty()) variables[kSettings.own_reducer.name] = "0";  // it has one already
    if (has_own_reducer) variables[kSettings.own_reducer_at.name] = start_own_reducer(supervisor);
    if (job.ranks) {
      start_ranks(supervisor, job, variables);
    } else {
      // A job on a shared pool gets no name here: it may span machines, and only its launcher can give all of
      // them the same one.
      if (own_pool && !kSettings.job.text()) variables[kSettings.job.name] = "run-" + random_hex<6>();
      supervisor.start_worker("", variables, job.body);
    }
    const int status = supervisor.finish(job.grace);
    if (status == 0 && job.after_success) job.after_success(supervisor);
    return status;
  });
}

}  // namespace allsum::cli
