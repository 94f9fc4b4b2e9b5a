// How the reducers that workers' hosts run for their own job are written down, and what their token is.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "proto/messages.hpp"

namespace allsum::config {

// "SECRET@HOST:PORT", with commas between several. Throws std::invalid_argument, which shows no secret.
std::vector<proto::OwnReducer> parse_own_reducers(std::string_view name, std::string_view text);

// A new token for the private pool of `allsum run`. It ends with the user's own, which may be empty.
std::string make_private_token(const std::string& users_token);
// The part of `token` that all hosts of a job have, which is the user's own. An own reducer's token is its
// secret and then this, so that reading the secret on its way is not enough.
std::string shared_token(const std::string& token);

// Whether `servers` is the pool that `allsum run` has started on loopback.
bool is_private_pool(std::string_view servers);

}  // namespace allsum::config
