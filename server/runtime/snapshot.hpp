// Gathers what `allsum status` and the metrics show. For fibers of the control thread.
#pragma once

#include <memory>
#include <span>

#include "proto/snapshot.hpp"
#include "server/core/registry.hpp"
#include "server/runtime/lane_thread.hpp"

namespace allsum::server {

using LaneThreads = std::span<const std::unique_ptr<LaneThread>>;

// Other fibers of `loop` run while it queries the lane threads. One that takes over a second is left out.
proto::Snapshot take_snapshot(EventLoop& loop, const Registry& registry, LaneThreads threads);

}  // namespace allsum::server
