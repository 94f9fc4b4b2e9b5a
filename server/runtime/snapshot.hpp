// Gathers what `allsum status` and the metrics show. For fibers of the control thread.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "proto/snapshot.hpp"
#include "server/core/registry.hpp"
#include "server/runtime/lane_thread.hpp"

namespace allsum::server {

using LaneThreads = std::span<const std::unique_ptr<LaneThread>>;

// Queries every lane thread, while other fibers run. A thread that takes more than a second is left out.
std::vector<OpenChunk> collect_open_chunks(EventLoop& loop, LaneThreads threads);

proto::Snapshot take_snapshot(const Registry& registry, LaneThreads threads,
                              std::span<const OpenChunk> open_chunks);

}  // namespace allsum::server
