// `allsum run` on a replica of a Vertex AI job.
#pragma once

#include <string>
#include <vector>

#include "client/cli/launch/launch.hpp"
#include "common/config/cluster_spec.hpp"

namespace allsum::cli {

// Sets the pool's variables in this process's environment, and corrects the ranks that Vertex AI has put
// there. A reducer's replica executes allsum-server and an evaluator's executes `program`, so this returns
// only on a worker. There it gives `job` a body that waits for the other replicas and then executes
// `program`.
void set_up_replica(const config::ClusterSpec& cluster, bool colocate,
                    const std::vector<std::string>& program, Launch& job);

}  // namespace allsum::cli
