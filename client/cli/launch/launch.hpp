// A job on this machine: its pool, its ranks and the variables that join them.
#pragma once

#include <functional>
#include <optional>

#include "client/cli/launch/supervisor.hpp"
#include "common/base/time.hpp"
#include "common/config/endpoint.hpp"
#include "common/config/launcher.hpp"

namespace allsum::cli {

struct Launch {
  std::optional<int> ranks;     // without it the body runs once, with no rank
  std::optional<int> reducers;  // to start, unless ALLSUM_SERVERS names a pool
  // This machine's place, if the job has several. Its name, master and any pool are then in the environment.
  std::optional<config::Placement> machine;
  std::vector<config::Endpoint> colocated;  // entries of the named pool to start here
  Seconds grace{10};
  Variables variables;  // for the workers, besides those of the pool and the rank
  std::function<int()> body;
};

// Whether ALLSUM_SERVERS is set. Throws std::invalid_argument if it or the token for it is bad.
bool pool_is_named();

// This process's number among those that a launcher started on this machine, or 0.
int local_rank();

// The allsum-server beside this program. Throws CannotExecute.
std::string server_program();

// Gives the exit status of the first rank that fails, or 0.
int launch(const Launch& job);

}  // namespace allsum::cli
