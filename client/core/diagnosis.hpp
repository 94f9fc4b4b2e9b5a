// What the reducers' reports add up to.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/core/link.hpp"
#include "client/core/settings.hpp"
#include "proto/chunk.hpp"

namespace allsum::client {

struct Suspicion {
  std::string text;
  proto::Duration grace;  // how long it must last to be believed
  size_t ranks;
};

// Ranks that some reducer has lost and none can hear. One reducer's word may be only a bad link.
std::optional<Suspicion> suspect_lost_ranks(const Settings& settings, std::span<const Link> links);

// Ranks that some reducer has never seen and none can hear.
std::vector<uint16_t> absent_ranks(std::span<const Link> links);

proto::Failure explain_late_start(const Settings& settings, std::span<const Link> links,
                                  proto::Duration waited);
proto::Failure explain_call_timeout(const Settings& settings, std::span<const Link> links,
                                    const proto::Call& call);

}  // namespace allsum::client
