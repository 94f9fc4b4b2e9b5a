#pragma once

#include <allsum/allsum.h>

#include <memory>

#include "client/cuda/failure.hpp"

namespace allsum::cuda {

struct DestroyHostComm {
  void operator()(allsum_comm* comm) const { allsum_comm_destroy(comm); }
};
using HostComm = std::unique_ptr<allsum_comm, DestroyHostComm>;

inline HostComm create_host_comm(const allsum_options& options) {
  allsum_comm* comm = nullptr;
  const allsum_status status = allsum_comm_create(&options, &comm);
  if (status != ALLSUM_OK) throw Failure(status, allsum_last_error());
  return HostComm(comm);
}

}  // namespace allsum::cuda
