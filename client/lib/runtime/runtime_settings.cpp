#include "client/lib/runtime/runtime_settings.hpp"

#include <algorithm>
#include <atomic>
#include <set>
#include <stdexcept>

#include "client/lib/runtime/log.hpp"
#include "client/lib/wire_choice.hpp"
#include "common/base/random.hpp"
#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/launcher.hpp"
#include "common/config/machine.hpp"
#include "common/config/per_process.hpp"
#include "common/config/settings.hpp"
#include "common/config/values.hpp"
#include "common/host/host_id.hpp"
#include "proto/checksum.hpp"

namespace allsum::client {
namespace {

using config::kSettings;

// Leaves room for the restart count and ordinal.
constexpr size_t kMaxUsersJobName = 200;
constexpr size_t kLeastChunkBytes = 4 << 10;
constexpr size_t kMaxWindow = 1 << 20;

void read_own_reducers(const allsum_options& options, CoreSettings& settings) {
  // Each costs a communicator two descriptors or more, and a process may have many communicators.
  settings.most_own_reducers = std::min(config::descriptor_limit() / 32, proto::kMaxOwnReducers);
  if (options.own_reducers != nullptr) {
    settings.own_reducers = config::parse_own_reducers("options.own_reducers", options.own_reducers);
    if (settings.own_reducers.empty()) settings.most_own_reducers = 0;
  } else if (!kSettings.own_reducer.read()) {
    settings.most_own_reducers = 0;
  } else if (const auto text = kSettings.own_reducer_at.text()) {
    // A launcher may have copied the variable to other hosts.
    for (const proto::OwnReducer& own : config::parse_own_reducers(kSettings.own_reducer_at.name, *text)) {
      if (own.host == host::name_of_this_place()) settings.own_reducer = own;
    }
  }
}

[[noreturn]] void explain_missing_pool() {
  if (config::variable("CLUSTER_SPEC")) {
    throw std::invalid_argument(
        "ALLSUM_SERVERS is not set; give the job a third worker pool and start this program with `allsum run "
        "--`, or use `allsum run --colocate --`");
  }
  throw std::invalid_argument(
      "ALLSUM_SERVERS is not set; list your allsum-server machines there as HOST[:PORT],..., "
      "or start this program with `allsum run --` to get a local pool");
}

// After read_own_reducers().
void read_pool_and_host(const allsum_options& options, CoreSettings& settings) {
  std::optional<std::string> servers =
      options.servers != nullptr ? options.servers : kSettings.servers.text();
  const bool is_private = servers && config::is_private_pool(*servers);
  // No other host could reach a private pool.
  if (is_private && !settings.own_reducers.empty()) servers.reset();
  if (!servers && settings.own_reducers.empty()) explain_missing_pool();
  if (servers) {
    for (const config::Endpoint& entry : config::parse_pool(
             options.servers != nullptr ? "options.servers" : kSettings.servers.name, *servers))
      settings.reducers.push_back(to_string(entry));
  }
  const bool is_apart = options.host_id != nullptr && *options.host_id == '\0';
  settings.host = host::id_of(options.host_id != nullptr && !is_apart ? options.host_id : host::this_host());
  // A private pool exists to load the reducers, so there each rank counts as a host.
  settings.combines = kSettings.shared_memory.read() && !is_apart && !(is_private && servers);
}

net::Credentials read_credentials(const allsum_options& options, bool has_pool) {
  net::Credentials credentials{
      options.token != nullptr ? std::string(config::trim(options.token)) : config::token_from_environment(),
      kSettings.encrypt.read()};
  if (credentials.encrypt &&
      (has_pool ? credentials.token : config::shared_token(credentials.token)).empty()) {
    throw std::invalid_argument(
        "ALLSUM_ENCRYPT needs a token as its key; set ALLSUM_TOKEN or ALLSUM_TOKEN_FILE");
  }
  return credentials;
}

void read_times(const allsum_options& options, CoreSettings& settings) {
  const auto timeouts = config::resolve_timeouts(options.timeout_seconds, options.join_timeout_seconds);
  settings.timeout = timeouts.call;
  settings.join_timeout = timeouts.join;
  settings.silence = kSettings.silence.read();
  settings.host_silence =
      options.host_silence_seconds != 0
          ? config::option_as_duration("options.host_silence_seconds", options.host_silence_seconds)
          : kSettings.host_silence.read_or(
                std::max(kSettings.host_silence.default_value(), settings.silence));
  const Duration most = std::max(settings.timeout / 2, Duration(kSettings.silence.least));
  if (settings.silence > most) {
    log(LogLevel::kWarning,
        cat("a timeout of ", format_seconds(settings.timeout),
            " leaves no time to replace a silent reducer, so ALLSUM_SILENCE is lowered from ",
            format_seconds(settings.silence), " to ", format_seconds(most)));
    settings.silence = most;
  }
}

void read_rank_labels(const allsum_options& options, CoreSettings& settings) {
  if (options.global_rank != nullptr) settings.global_rank = *options.global_rank;
  if (settings.global_rank.value_or(0) < 0)
    config::reject("options.global_rank", cat(*options.global_rank), "a number of 0 or more");
  if (options.rank_labels == nullptr) return;
  settings.labels = {{options.rank_labels, options.rank_labels + settings.world_size}};
  if (const int least = std::ranges::min(settings.labels.labels); least < 0)
    config::reject("options.rank_labels", cat(least), "a number of 0 or more for each rank");
}

void read_chunk_and_window(CoreSettings& settings) {
  const size_t chunk = kSettings.chunk.read();
  if (chunk % 8 != 0) config::reject(kSettings.chunk.name, *kSettings.chunk.text(), "a multiple of 8 bytes");
  settings.chunk_bytes = chunk;
  settings.least_chunk_bytes = kSettings.chunk.read_or(kLeastChunkBytes);
  settings.most_window =
      kSettings.window.read_or(std::min(kSettings.window.default_value(), 32768 * chunk)) / chunk;
  if (settings.most_window == 0 || settings.most_window > kMaxWindow) {
    config::reject(kSettings.window.name, *kSettings.window.text(),
                   cat("the size of 1 to ", kMaxWindow, " chunks of ", format_bytes(chunk)));
  }
  settings.window = std::min({settings.most_window, kFirstWindowBytes / chunk, size_t{4096}});
}

void read_lanes_and_threads(CoreSettings& settings) {
  // The bound limits how many of the host process's descriptors we take.
  settings.most_lanes = kSettings.lanes.read_or(std::clamp<size_t>(
      256 / (settings.reducers.size() + settings.own_reducers.size()), 4, proto::kMaxLanes));
  settings.lanes = kSettings.lanes.read_or(1);
  // Half of this rank's cores are left to the program.
  const size_t cores = config::share_of_cpus(config::ranks_on_this_host());
  settings.io_threads = kSettings.threads.read_or(std::clamp<size_t>(cores / 2, 1, 16));
}

// How many communicators a rank has made under one job name. Ranks may be threads of one process, so each has
// its own count.
struct Ordinal {
  std::string job;
  uint16_t rank = 0;
  Ordinal* older = nullptr;
  uint64_t next = 0;
};

// A forked child continues its parent's counts. The list grows by single stores, so it is whole at any fork.
constinit std::atomic<Ordinal*> ordinals = nullptr;
constinit config::PerProcessMutex ordinals_mutex;

uint64_t next_ordinal(const std::string& job, uint16_t rank) {
  const auto lock = ordinals_mutex.lock();
  Ordinal* ordinal = ordinals;
  while (ordinal != nullptr && (ordinal->rank != rank || ordinal->job != job)) ordinal = ordinal->older;
  if (ordinal == nullptr) ordinals = ordinal = new Ordinal{job, rank, ordinals};
  return ordinal->next++;
}

std::string read_job_name(const allsum_options& options) {
  if (options.job != nullptr) {
    std::string job = options.job;
    if (job.empty() || job.size() > proto::kMaxJobName)
      config::reject("options.job", job, "a name of 1 to 256 bytes");
    return job;
  }
  const auto job = config::job_from_environment();
  if (!job)
    throw std::invalid_argument(
        "ALLSUM_JOB is not set and no launcher gave the job an id; set it to a name that all ranks share");
  if (job->size() > kMaxUsersJobName) config::reject(kSettings.job.name, *job, "a name of at most 200 bytes");
  return *job;
}

constinit config::PerProcess<std::set<std::string>> already_warned_of;

}  // namespace

void warn_of_unknown_variables() {
  for (const std::string& name : config::unknown_variables()) {
    if (!already_warned_of.lock()->insert(name).second) continue;
    log(LogLevel::kWarning, printable(name) + " is not one of allsum's settings, and has no effect");
  }
}

RuntimeSettings read_runtime_settings(const allsum_options& options) {
  warn_of_unknown_variables();  // first, since a misspelt name may be the cause of an error below
  RuntimeSettings settings;
  read_own_reducers(options, settings);
  read_pool_and_host(options, settings);
  settings.credentials = read_credentials(options, !settings.reducers.empty());
  settings.encrypts = settings.credentials.encrypt;
  settings.socket_tuning = net::socket_tuning_from_environment();
  settings.logs_info = kSettings.log_level.read() == LogLevel::kInfo;
  const config::Placement placement = config::resolve_placement({options.rank, options.world_size});
  settings.rank = placement.rank;
  settings.world_size = placement.world_size;
  read_rank_labels(options, settings);
  read_chunk_and_window(settings);
  read_lanes_and_threads(settings);
  settings.balances = kSettings.balance.read();
  // TLS does not hide the amount of traffic, which would tell how much of the data is zero.
  settings.skips_zeros =
      settings.encrypts ? kSettings.skip_zeros.read_or(false) : kSettings.skip_zeros.read();
  settings.wire = read_wire(options);
  read_times(options, settings);
  settings.rank_incarnation = random_id();
  // Last, so that a rejected setting does not use up an ordinal.
  settings.job = settings.open_as = read_job_name(options);
  const bool has_launch = options.launch != nullptr && *options.launch != '\0';
  settings.launch = has_launch ? std::string(options.launch).substr(0, proto::kMaxJobName) : settings.job;
  if (options.job == nullptr)
    settings.job +=
        cat("/", config::restarts_from_environment(), "/", next_ordinal(settings.open_as, settings.rank));
  return settings;
}

RuntimeSettings read_joiners_settings(allsum_options options) {
  const std::string name = read_job_name(options);
  options.job = name.c_str();
  options.rank_labels = options.global_rank = nullptr;
  if (options.party == nullptr) {
    options.rank = 0;
    options.world_size = 1;
  }
  RuntimeSettings settings = read_runtime_settings(options);
  const uint64_t party = options.party != nullptr ? proto::digest(options.party) : random_id();
  settings.job = cat(name.substr(0, kMaxUsersJobName), "/joining/", party);
  settings.is_joiner = true;
  return settings;
}

}  // namespace allsum::client
