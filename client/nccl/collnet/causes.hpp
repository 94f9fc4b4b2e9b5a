// Tells the user why a communicator does without the reducers, where NCCL leaves CollNet out in silence. Each
// cause is given once in a process.
#pragma once

#include <string>

#include "client/nccl/collnet/pool_settings.hpp"

namespace allsum::nccl {

// The causes that both the tuner and a group's members can find. Each follows "because".
constexpr const char* kTooFewNodes = "on two nodes a ring is as fast as any pool";
constexpr const char* kAlgoExcludes = "NCCL_ALGO leaves CollNet out";

void warn_of_ring(const std::string& cause);

// NCCL has asked this process to join a CollNet group.
void note_listen();

// A program may also enable it in a communicator's configuration, which shows only when NCCL listens.
bool is_collnet_enabled();

// For a new communicator. Warns of what this process can see for itself. True if it should have been asked to
// join a group and was not, for a cause that lies elsewhere.
bool check_communicator(const PoolSettings& pool, size_t ranks, size_t nodes);
// For such a communicator's first call that would have gained.
void warn_of_missing_group();

}  // namespace allsum::nccl
