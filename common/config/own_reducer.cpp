#include "common/config/own_reducer.hpp"

#include <algorithm>
#include <stdexcept>

#include "common/base/text.hpp"
#include "common/config/endpoint.hpp"
#include "common/config/settings.hpp"
#include "common/config/values.hpp"

namespace allsum::config {

std::vector<proto::OwnReducer> parse_own_reducers(std::string_view name, std::string_view text) {
  std::vector<proto::OwnReducer> reducers;
  for (size_t at = 0; at < text.size();) {
    const std::string_view whole = text.substr(at, text.find(',', at) - at);
    at += whole.size() + 1;
    const std::string_view entry = trim(whole);
    const size_t secret_size = entry.find('@');
    if (secret_size == 0 || secret_size > proto::kMaxSecret)
      throw std::invalid_argument(cat(name, " needs entries as `allsum-server --own` reports them: SECRET@HOST:PORT"));
    const Endpoint endpoint = parse_endpoint(cat("an address in ", name), entry.substr(secret_size + 1));
    const std::string address = to_string(endpoint);
    reducers.push_back({address.substr(0, address.rfind(':')), endpoint.port, std::string(entry.substr(0, secret_size))});
  }
  return reducers;
}

bool is_private_pool(std::string_view servers) { return kSettings.private_pool.text() == trim(servers); }

}  // namespace allsum::config
