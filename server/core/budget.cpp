#include "server/core/budget.hpp"

#include <algorithm>

#include "common/base/text.hpp"

namespace allsum::server {
namespace {

// Such a lane buffer is large enough to be worth a system call, and small enough to stay cached until summed.
constexpr size_t kBestBufferBytes = 256 << 10;

Grant size_grant(const proto::Join& job, bool encrypted, size_t lanes, size_t frames) {
  const size_t buffer_bytes = frames * proto::ChunkReader::largest_frame(job.chunk_bytes);
  const size_t connections = job.world_size * (lanes + 1);
  const uint64_t memory = lanes * (job.world_size + 1) * buffer_bytes +
                          connections * (kConnectionBytes + (encrypted ? kTlsBytes : 0));
  return {{job.world_size, job.chunk_bytes, buffer_bytes}, lanes, memory, connections, encrypted};
}

}  // namespace

std::variant<Grant, std::string> Budget::reserve(const proto::Join& job, bool encrypted) {
  if (jobs_ >= limits_.jobs) return cat("it already serves ", jobs_, " jobs, which is its --max-jobs");
  const size_t free_connections = limits_.connections - connections_;

  size_t lanes = std::min<size_t>(job.lanes, limits_.lanes);
  size_t frames = std::clamp<size_t>(kBestBufferBytes / proto::ChunkReader::largest_frame(job.chunk_bytes), 1,
                                     job.window);
  Grant grant = size_grant(job, encrypted, lanes, frames);
  // Above its minimum, a job may use at most half of the free memory and connections, so that later jobs fit
  // too. Its buffers shrink first, and then it gets fewer lanes.
  while ((grant.memory > free_memory() / 2 || grant.connections > free_connections / 2) &&
         lanes * frames > 1) {
    if (lanes > 1 && (frames <= 4 || grant.connections > free_connections / 2)) {
      --lanes;
    } else if (grant.memory > free_memory() / 2) {
      frames /= 2;
    } else {
      break;
    }
    grant = size_grant(job, encrypted, lanes, frames);
  }

  if (std::string lack = lack_of_memory(grant, grant.memory, "of memory"); !lack.empty()) return lack;
  if (grant.connections > free_connections) {
    return cat("a job of ", job.world_size, " ranks needs ", grant.connections, " connections, and ",
               free_connections, " of the ", limits_.connections,
               " that its limit on open files allows are free");
  }
  memory_ += grant.memory;
  connections_ += grant.connections;
  ++jobs_;
  return grant;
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
