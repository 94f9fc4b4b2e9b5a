#pragma once

#include <allsum/allsum.hpp>
#include <cstdio>
#include <span>

#include "client/lib/boundary.hpp"
#include "common/base/text.hpp"

namespace allsum::cuda {

// The library's exception, which the C API turns into a status and an allsum_failure.
struct GpuFailure : std::exception, client::FailureRecord {
  explicit GpuFailure(const FailureRecord& record) : FailureRecord(record) {}
  template <class... Parts>
  explicit GpuFailure(allsum_status code, const Parts&... parts) : FailureRecord(of(code, cat(parts...))) {}

  // From a failure of liballsum. `users_ranks` maps its ranks to the user's, if they differ.
  explicit GpuFailure(const Error& error, const char* prefix = "", std::span<const int> users_ranks = {})
      : FailureRecord{.status = error.status()} {
    std::snprintf(text.data(), text.size(), "%s%s", prefix, error.what());
    client::copy_text(error.reducer(), reducer);
    for (const int rank : error.ranks()) ranks[users_ranks.empty() ? rank : users_ranks[rank]] = true;
  }

  GpuFailure blaming(std::initializer_list<int> blamed, allsum_ticket failed_call = 0) && {
    for (const int rank : blamed) ranks[rank] = true;
    call = failed_call;
    return *this;
  }

  const char* what() const noexcept override { return text.data(); }

  // Another node is lost, and this one may go on without it. So it keeps its place in the rails and the
  // world.
  bool spares_node = false;
};

// For a rank that cannot be in the job's next generation.
inline GpuFailure given_up(int rank, std::string_view reason) {
  return GpuFailure(ALLSUM_PEER_LOST, "rank ", rank, " has been given up with its node: ", reason)
      .blaming({rank});
}

// The exception being handled, as a GpuFailure. It allocates nothing.
inline GpuFailure current_failure() {
  try {
    throw;
  } catch (const GpuFailure& failure) {
    return failure;
  } catch (const Error& error) {
    return GpuFailure(error);
  } catch (const std::exception& error) {
    const auto [status, text] = client::classify(error);
    return GpuFailure(client::FailureRecord::of(status, text));
  }
}

template <class... Parts>
void require(bool condition, const Parts&... complaint) {
  if (!condition) throw GpuFailure(ALLSUM_INVALID_ARGUMENT, complaint...);
}

}  // namespace allsum::cuda
