#include <unistd.h>

#include <algorithm>
#include <memory>
#include <thread>

#include "client/cli/command.hpp"
#include "client/cli/status/summary.hpp"
#include "common/config/cluster_spec.hpp"
#include "common/config/environment.hpp"
#include "common/config/settings.hpp"

namespace allsum::cli {
namespace {

struct StatusOptions {
  std::vector<config::Endpoint> pool;
  Seconds interval{1};
  Seconds timeout{5};
  std::optional<std::string> token_file;
  bool watch = false;
  bool json = false;
};

void find_pool(std::vector<config::Endpoint>& pool, net::Credentials& credentials) {
  if (pool.empty() && config::kSettings.servers.text()) {
    pool = config::pool_from_environment();  // with the user's token, as in `allsum run`
  } else if (pool.empty() || credentials.token.empty()) {
    if (const auto cluster = config::cluster_from_environment()) {
      if (pool.empty()) pool = cluster->reducers;
      if (credentials.token.empty()) credentials.token = derived_token(*cluster);
    }
  }
  require(!pool.empty(), "no pool is named; give --servers or set ALLSUM_SERVERS");
}

int show_status(StatusOptions options) {
  net::Credentials credentials = read_credentials(options.token_file);
  find_pool(options.pool, credentials);
  const auto ask = [&] {
    return query_status(options.pool, credentials, std::chrono::ceil<Duration>(options.timeout));
  };
  const auto answered = [](const StatusReply& reply) { return reply.snapshot.has_value(); };
  const bool redraws = options.watch && !options.json && isatty(STDOUT_FILENO) != 0;

  for (std::vector<StatusReply> replies = ask();;) {
    const std::vector<StatusReply> before = replies;
    if (options.watch || std::ranges::any_of(before, answered)) {
      std::this_thread::sleep_for(options.interval);
      replies = ask();
    }
    const PoolSummary summary = summarize(before, replies);
    std::string page = options.json ? to_json(summary) : to_text(summary);
    if (redraws) page.insert(0, "\x1b[H\x1b[J");
    if (options.watch && !options.json && !redraws) page += "\n";
    print(page);
    if (!options.watch) return std::ranges::all_of(replies, answered) ? 0 : 1;
  }
}

}  // namespace

Command status_command() {
  const auto options = std::make_shared<StatusOptions>();
  return {
      .name = "status",
      .summary = "Show a pool: its reducers, its jobs, what they gain, and the ranks that hold them up.",
      .footer =
          "It needs the pool's token, from --token-file, ALLSUM_TOKEN or ALLSUM_TOKEN_FILE.\n"
          "The exit status is 1 if a reducer does not answer.",
      .flags = {{"--servers", "LIST", "The pool, in place of ALLSUM_SERVERS",
                 take_with(options->pool, config::parse_pool)},
                {"--token-file", "PATH", "The pool's secret, in place of ALLSUM_TOKEN or ALLSUM_TOKEN_FILE",
                 [options](std::string_view, std::string_view path) { options->token_file = path; }},
                {"--watch", "", "Refresh until interrupted", turn_on(options->watch)},
                {"--interval", "TIME", "Rates are measured, and --watch refreshes, over this time (1s)",
                 take_with(options->interval, config::parse_duration)},
                {"--timeout", "TIME", "For a reducer to answer (5s)",
                 take_with(options->timeout, config::parse_duration)},
                {"--json", "", "Print JSON in place of the text, a line for each report",
                 turn_on(options->json)}},
      .run = [options](const std::vector<std::string>&) { return show_status(*options); }};
}

}  // namespace allsum::cli
