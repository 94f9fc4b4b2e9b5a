#include "common/config/own_reducer.hpp"

#include <array>
#include <stdexcept>

#include "common/base/random.hpp"
#include "common/base/text.hpp"
#include "common/config/endpoint.hpp"
#include "common/config/settings.hpp"
#include "common/config/values.hpp"

namespace allsum::config {
namespace {

constexpr std::string_view kPrivatePrefix = "private-";
using RandomPart = std::array<uint8_t, 16>;

}  // namespace

std::string make_private_token(const std::string& users_token) {
  return cat(kPrivatePrefix, to_hex(random_value<RandomPart>()), users_token);
}

std::string shared_token(const std::string& token) {
  const size_t made_up = kPrivatePrefix.size() + 2 * sizeof(RandomPart);
  return token.starts_with(kPrivatePrefix) && token.size() >= made_up ? token.substr(made_up) : token;
}

std::vector<proto::OwnReducer> parse_own_reducers(std::string_view name, std::string_view text) {
  std::vector<proto::OwnReducer> reducers;
  for (size_t at = 0; at < text.size();) {
    const std::string_view whole = text.substr(at, text.find(',', at) - at);
    at += whole.size() + 1;
    const std::string_view entry = trim(whole);
    const size_t secret_size = entry.find('@');
    if (secret_size == 0 || secret_size > proto::kMaxSecret)
      throw std::invalid_argument(
          cat(name, " needs entries as `allsum-server --own` reports them: SECRET@HOST:PORT"));
    const Endpoint endpoint = parse_endpoint(cat("an address in ", name), entry.substr(secret_size + 1));
    reducers.push_back(
        {without_port(to_string(endpoint)), endpoint.port, std::string(entry.substr(0, secret_size))});
  }
  return reducers;
}

bool is_private_pool(std::string_view servers) { return kSettings.private_pool.text() == trim(servers); }

}  // namespace allsum::config
