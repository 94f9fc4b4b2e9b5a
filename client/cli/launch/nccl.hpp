// What makes NCCL, in a program that knows nothing of allsum, load the plugin. docs/nccl.md has the list.
#pragma once

#include "client/cli/launch/supervisor.hpp"

namespace allsum::cli {

// Leaves out what the user has set. Empty if the user has chosen another network or the plugin is missing.
Variables nccl_variables();

}  // namespace allsum::cli
