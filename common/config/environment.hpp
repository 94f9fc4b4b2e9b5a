#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/time.hpp"
#include "common/config/endpoint.hpp"

namespace allsum::config {

// A variable's value without the space around it. An empty one counts as unset.
std::optional<std::string> variable(const char* name);

// The reducers in ALLSUM_SERVERS; none if it is unset.
std::vector<Endpoint> pool_from_environment();

// A field of allsum_options that has been set.
Duration option_as_duration(const char* name, double seconds);

struct Timeouts {
  Duration call;
  Duration join;
};

// From the two fields of allsum_options, in which 0 means unset, and ALLSUM_TIMEOUT.
Timeouts resolve_timeouts(double timeout_seconds, double join_timeout_seconds);

// The pool's secret from ALLSUM_TOKEN or ALLSUM_TOKEN_FILE; empty if there is none.
std::string token_from_environment();

// A file's bytes, text or not, without the white space around them. `name` is the setting, for errors.
std::string read_token_file(std::string_view name, const std::string& path);

}  // namespace allsum::config
