#include <algorithm>
#include <stdexcept>
#include <thread>

#include "client/cli/command.hpp"
#include "client/cli/launch/launch.hpp"
#include "common/config/environment.hpp"
#include "common/config/settings.hpp"
#include "common/net/clock.hpp"
#include "common/net/socket.hpp"

namespace allsum::cli {
namespace {

using namespace std::chrono_literals;

// Connecting a datagram socket picks its route, and sends nothing.
bool is_ours(const net::Address& address) {
  const net::Fd probe(socket(address.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return probe && connect(probe.get(), address.get(), address.size) == 0 && net::stays_on_host(probe);
}

}  // namespace

std::vector<config::Endpoint> entries_on_this_machine() {
  const auto pool = config::pool_from_environment();
  const Time deadline = net::now() + config::kSettings.timeout.read();
  for (;; std::this_thread::sleep_for(500ms)) {
    std::vector<config::Endpoint> ours;
    std::string trouble;
    for (const config::Endpoint& entry : pool) {
      try {
        if (std::ranges::any_of(net::resolve(entry), is_ours)) ours.push_back(entry);
      } catch (const std::runtime_error& error) {
        trouble = cat(" (", error.what(), ")");
      }
    }
    if (!ours.empty()) return ours;
    require(!trouble.empty() && net::now() < deadline,
            "--colocate found no entry of ALLSUM_SERVERS that is this machine", trouble,
            "; list the workers' machines there too");
  }
}

config::Endpoint listening_address(const config::Endpoint& entry) {
  const std::vector<net::Address> numeric = net::resolve_numeric(entry);
  if (entry.host == "localhost" || (!numeric.empty() && net::is_loopback(numeric[0]))) return entry;
  // It listens on every address, since a machine's own name often resolves to loopback, or not yet at all.
  require(!config::token_from_environment().empty(),
          "--colocate opens a reducer to the network, so it needs a token; set ALLSUM_TOKEN or "
          "ALLSUM_TOKEN_FILE");
  return {net::every_address(), entry.port};
}

}  // namespace allsum::cli
