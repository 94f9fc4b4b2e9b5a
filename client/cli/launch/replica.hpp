// `allsum run` on a replica of a Vertex AI job.
#pragma once

#include <string>
#include <vector>

#include "client/cli/launch/launch.hpp"
#include "common/config/cluster_spec.hpp"

namespace allsum::cli {

// Names the pool in this process's environment, and corrects what Vertex AI has put there. A reducer's
// replica becomes allsum-server, and an evaluator's becomes `program`, so it returns only on a worker. There
// it gives `job` a body that waits for the other replicas and then becomes `program`.
void set_up_replica(const config::ClusterSpec& cluster, bool colocate, const std::vector<std::string>& program,
                    Launch& job);

}  // namespace allsum::cli
