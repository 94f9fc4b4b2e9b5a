#include "server/core/budget.hpp"

#include <algorithm>

#include "common/base/text.hpp"

namespace allsum::server {
namespace {

// Such a lane buffer is large enough to be worth a system call, and small enough to stay cached until summed.
constexpr size_t kBestBufferBytes = 256 << 10;
constexpr size_t kMostFrames = 64;

Grant size_grant(const LaneShape& shape, bool encrypted, size_t lanes) {
  const size_t connections = shape.world_size * (lanes + 1);
  const uint64_t memory = lanes * (shape.world_size + 1) * shape.buffer_bytes +
                          connections * (kConnectionBytes + (encrypted ? kTlsBytes : 0));
  return {shape, lanes, memory, connections, encrypted};
}

}  // namespace

std::variant<Grant, std::string> Budget::reserve(const proto::Join& job, bool encrypted) {
  if (jobs_ >= limits_.jobs) return cat("it already serves ", jobs_, " jobs, which is its --max-jobs");
  const size_t free_connections = limits_.connections - connections_;

  const size_t frame = proto::ChunkReader::largest_frame(job.chunk_bytes);
  Grant grant;
  // Above its minimum, a job may use at most half of the free memory, so that later jobs fit too.
  for (size_t frames = std::clamp<size_t>(kBestBufferBytes / job.chunk_bytes, 1,
                                          std::min<size_t>(job.window, kMostFrames));
       frames > 0 && (grant.lanes == 0 || grant.memory > free_memory() / 2); frames /= 2) {
    grant = size_grant({job.world_size, job.chunk_bytes, frames * frame}, encrypted, 1);
  }

  if (std::string lack = lack_of_memory(grant, grant.memory, "of memory"); !lack.empty()) return lack;
  if (grant.connections > free_connections) {
    return cat("a job of ", job.world_size, " ranks needs ", grant.connections, " connections, and ",
               free_connections, " of the ", limits_.connections,
               " that its limit on open files (`ulimit -n`) allows are free");
  }
  take(grant);
  return grant;
}

void Budget::widen(Grant& grant, size_t lanes) {
  release(grant);
  while (grant.lanes < std::min(lanes, limits_.lanes)) {
    const Grant wider = size_grant(grant.shape, grant.covers_tls, grant.lanes + 1);
    if (wider.memory > free_memory() / 2 || wider.connections > (limits_.connections - connections_) / 2)
      break;
    grant = wider;
  }
  take(grant);
}

void Budget::take(const Grant& grant) {
  memory_ += grant.memory;
  connections_ += grant.connections;
  ++jobs_;
}

std::string Budget::cover_tls(Grant& grant) {
  if (grant.covers_tls) return {};
  const uint64_t bytes = grant.connections * kTlsBytes;
  if (std::string lack = lack_of_memory(grant, bytes, "more memory for TLS"); !lack.empty()) return lack;
  memory_ += bytes;
  grant.memory += bytes;
  grant.covers_tls = true;
  return {};
}

std::string Budget::lack_of_memory(const Grant& grant, uint64_t bytes, const char* what) const {
  if (bytes <= free_memory()) return {};
  return cat("a job of ", grant.shape.world_size, " ranks needs ", format_bytes(bytes), " ", what, ", and ",
             format_bytes(free_memory()), " of its --memory ", format_bytes(limits_.memory), " is free (",
             jobs_, " jobs hold ", format_bytes(memory_), ")");
}

void Budget::release(const Grant& grant) {
  memory_ -= grant.memory;
  connections_ -= grant.connections;
  --jobs_;
}

}  // namespace allsum::server
