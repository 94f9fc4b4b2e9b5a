#include "client/cli/launch/launch.hpp"

#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <thread>

#include "client/cli/command.hpp"
#include "common/config/endpoint.hpp"
#include "common/config/environment.hpp"
#include "common/net/socket.hpp"
#include "proto/text.hpp"

namespace allsum::cli {
namespace {

using proto::cat;

constexpr int kDefaultReducers = 2;
constexpr const char* kLoopback = "127.0.0.1";

std::string random_hex(size_t digits) {
  std::string text(digits, '\0');
  if (getentropy(text.data(), text.size()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot get random bytes");
  }
  for (char& c : text) c = "0123456789abcdef"[c & 15];
  return text;
}

std::vector<std::string> reducer_command(int reducers) {
  const std::string server =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("allsum-server");
  if (access(server.c_str(), X_OK) != 0) throw CannotExecute(server, errno);
  // The workers share these cores.
  const int threads =
      std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / (2 * reducers), 1, 4);
  return {server, "--listen", cat(kLoopback, ":0"), "--threads", cat(threads), "--log-level", "warning"};
}

// Every user of the machine can reach loopback and read command lines, hence a token, in the environment.
Variables start_pool(Supervisor& supervisor, int reducers) {
  Variables variables = {{"ALLSUM_TOKEN", random_hex(32)}, {"ALLSUM_TOKEN_FILE", std::nullopt}};
  std::string servers;
  for (const std::string& address :
       supervisor.start_reducers(reducers, reducer_command(reducers), variables)) {
    servers += cat(servers.empty() ? "" : ",", address);
  }
  variables["ALLSUM_SERVERS"] = servers;
  return variables;
}

uint16_t free_port() {
  const net::Fd listener = net::listen_on(net::resolve_numeric({kLoopback, 0}).at(0));
  return net::to_endpoint(net::local_address(listener)).port;
}

void start_ranks(Supervisor& supervisor, const Launch& job, Variables variables) {
  variables["ALLSUM_JOB"] = cat(config::variable("ALLSUM_JOB").value_or("run"), "-", random_hex(12));
  variables["WORLD_SIZE"] = variables["LOCAL_WORLD_SIZE"] = cat(*job.ranks);
  variables["MASTER_ADDR"] = kLoopback;
  variables["MASTER_PORT"] = cat(free_port());
  for (int rank = 0; rank < *job.ranks; ++rank) {
    variables["RANK"] = variables["LOCAL_RANK"] = cat(rank);
    supervisor.start_worker(cat("rank ", rank), variables, job.body);
  }
}

}  // namespace

bool pool_is_named() {
  const auto servers = config::variable("ALLSUM_SERVERS");
  if (!servers) return false;
  config::parse_pool("ALLSUM_SERVERS", *servers);
  config::token_from_environment();
  return true;
}

int launch(const Launch& job) {
  // Checked here, so that a mistake is reported once and not by every rank.
  const bool own_pool = !pool_is_named();
  if (const auto timeout = config::variable("ALLSUM_TIMEOUT"))
    config::parse_duration("ALLSUM_TIMEOUT", *timeout);
  if (!own_pool && job.reducers) say("--reducers has no effect, since a pool is named already");

  return Supervisor::run([&](Supervisor& supervisor) {
    Variables variables = job.variables;
    if (own_pool) variables.merge(start_pool(supervisor, job.reducers.value_or(kDefaultReducers)));
    if (job.ranks) {
      start_ranks(supervisor, job, variables);
    } else {
      // On a shared pool the job may span machines, and only its launcher can name it alike on all.
      if (own_pool && !config::variable("ALLSUM_JOB")) variables["ALLSUM_JOB"] = "run-" + random_hex(12);
      supervisor.start_worker("", variables, job.body);
    }
    return supervisor.finish(job.grace);
  });
}

}  // namespace allsum::cli
