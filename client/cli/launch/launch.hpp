// A job on this machine: its pool, its ranks and the variables that join them.
#pragma once

#include <functional>
#include <optional>

#include "client/cli/launch/supervisor.hpp"
#include "common/config/cluster_spec.hpp"
#include "common/config/endpoint.hpp"
#include "common/config/launcher.hpp"

namespace allsum::cli {

struct Launch {
  std::optional<int> ranks;     // without it the body runs once, with no rank
  std::optional<int> reducers;  // to start, unless ALLSUM_SERVERS names a pool; may be 0
  // This machine's place, if the job has several. Its name, master and any pool are then in the environment.
  std::optional<config::Placement> machine;
  std::vector<config::Endpoint> colocated;  // entries of the named pool to start here
  bool may_span_hosts = false;              // so this one runs a reducer of its own
  Seconds grace{10};
  AfterFailure after_failure = AfterFailure::kEnd;
  Variables variables;  // for the workers, besides those of the pool and the rank
  std::function<int()> body;
  std::function<void(const Supervisor&)> after_success;  // may be empty
};

// Whether ALLSUM_SERVERS is set. Throws std::invalid_argument if it or the token for it is bad.
bool pool_is_named();

// The allsum-server beside this program. Throws CannotExecute.
std::string server_program();

// Gives the exit status of the first failure that the job has not outlived, or 0.
int launch(const Launch& job);

// ---- colocate.cpp: the reducers of a shared pool that run on the workers' own machines ----

// The entries of ALLSUM_SERVERS that name this machine, of which there is at least one. It waits up to
// ALLSUM_TIMEOUT for names that do not resolve yet.
std::vector<config::Endpoint> entries_on_this_machine();

// Where the reducer that the pool lists as `entry` must listen.
config::Endpoint listening_address(const config::Endpoint& entry);

// ---- nccl.cpp: what makes NCCL load the plugin. ----

// Leaves out what the user has set. Empty if the user has chosen another network or the plugin is missing.
Variables nccl_variables();

// ---- replica.cpp: `allsum run` on a replica of a Vertex AI job ----

// Sets the pool's variables in this process's environment, and corrects the ranks that Vertex AI has put
// there. A reducer's replica executes allsum-server and an evaluator's executes `program`, so this returns
// only on a worker. There it gives `job` a body that waits for the other replicas and then executes
// `program`.
void set_up_replica(const config::ClusterSpec& cluster, bool colocate,
                    const std::vector<std::string>& program, Launch& job);

}  // namespace allsum::cli
