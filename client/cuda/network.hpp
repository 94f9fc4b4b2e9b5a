#pragma once

#include <allsum/allsum.h>

#include <memory>

#include "client/cuda/failure.hpp"

namespace allsum::cuda {

struct LeaveNetwork {
  void operator()(allsum_comm* comm) const { allsum_comm_destroy(comm); }
};
using Network = std::unique_ptr<allsum_comm, LeaveNetwork>;

inline Network join_network(const allsum_options& options) {
  allsum_comm* comm = nullptr;
  const allsum_status status = allsum_comm_create(&options, &comm);
  if (status != ALLSUM_OK) throw Failure(status, allsum_last_error());
  return Network(comm);
}

}  // namespace allsum::cuda
