#include "client/lib/runtime/config.hpp"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "client/lib/runtime/log.hpp"
#include "client/lib/runtime/unknown_variables.hpp"
#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/launcher.hpp"
#include "common/config/machine.hpp"
#include "common/config/per_process.hpp"
#include "common/config/values.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;
using config::variable;

// Leaves room for the restart count and ordinal.
constexpr size_t kMaxUsersJobName = 200;
constexpr uint64_t kDefaultWindowBytes = 16 << 20;
constexpr size_t kMaxWindow = 1 << 20;
constexpr Duration kLeastSilence = 200ms;

void read_placement(const allsum_options& options, CoreSettings& settings) {
  config::Placement placement{options.rank, options.world_size};
  if (options.rank == -1 || options.world_size == 0) {
    const auto launched = config::placement_from_environment();
    if (!launched) {
      throw std::invalid_argument(
          cat(variable("WORLD_SIZE") ? "RANK is" : "RANK and WORLD_SIZE are",
              " not set; start this program with `allsum run -n N --`, torchrun, mpirun or srun"));
    }
    if (options.rank == -1) placement.rank = launched->rank;
    if (options.world_size == 0) placement.world_size = launched->world_size;
  }
  settings.world_size =
      config::parse_integer("the world size", cat(placement.world_size), 1, proto::kMaxRanks);
  settings.rank = config::parse_integer("the rank", cat(placement.rank), 0, settings.world_size - 1);
}

std::vector<config::Endpoint> read_pool(const allsum_options& options) {
  if (options.servers != nullptr) return config::parse_pool("options.servers", options.servers);
  if (const auto servers = variable("ALLSUM_SERVERS")) return config::parse_pool("ALLSUM_SERVERS", *servers);
  if (variable("CLUSTER_SPEC")) {
    throw std::invalid_argument(
        "ALLSUM_SERVERS is not set; give the job a third worker pool and start this program with `allsum run "
        "--`, or use `allsum run --colocate --`");
  }
  throw std::invalid_argument(
      "ALLSUM_SERVERS is not set; list your allsum-server machines there as HOST[:PORT],..., "
      "or start this program with `allsum run --` to get a local pool");
}

net::Credentials read_credentials(const allsum_options& options) {
  net::Credentials credentials{
      options.token != nullptr ? std::string(config::trim(options.token)) : config::token_from_environment(),
      config::parse_switch("ALLSUM_ENCRYPT", variable("ALLSUM_ENCRYPT").value_or("0"))};
  if (credentials.encrypt && credentials.token.empty()) {
    throw std::invalid_argument(
        "ALLSUM_ENCRYPT needs a token as its key; set ALLSUM_TOKEN or ALLSUM_TOKEN_FILE");
  }
  return credentials;
}

proto::Dtype read_wire(const allsum_options& options) {
  const std::string text = options.wire != nullptr ? options.wire : variable("ALLSUM_WIRE").value_or("exact");
  const std::string word = config::lower_case(text);
  if (word == "exact") return proto::Dtype::kFloat32;
  if (word == "bf16" || word == "bfloat16") return proto::Dtype::kBfloat16;
  if (word == "fp16" || word == "float16") return proto::Dtype::kFloat16;
  config::reject(options.wire != nullptr ? "options.wire" : "ALLSUM_WIRE", text, "exact, bf16 or fp16");
}

Duration read_time(const char* name, Duration fallback) {
  const auto text = variable(name);
  return text ? std::chrono::ceil<Duration>(config::parse_duration(name, *text)) : fallback;
}

Duration read_silence(const char* name, Duration fallback) {
  const Duration silence = read_time(name, fallback);
  if (silence < kLeastSilence || silence > 24h) config::reject(name, *variable(name), "from 200ms to 24h");
  return silence;
}

Duration option_time(const char* name, double seconds) {
  if (!(seconds > 0)) config::reject(name, std::to_string(seconds), "seconds above zero");
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(std::min(seconds, 1e9)));
}

void read_times(const allsum_options& options, CoreSettings& settings) {
  settings.timeout = options.timeout_seconds != 0
                         ? option_time("options.timeout_seconds", options.timeout_seconds)
                         : read_time("ALLSUM_TIMEOUT", settings.timeout);
  settings.join_timeout = options.join_timeout_seconds != 0
                              ? option_time("options.join_timeout_seconds", options.join_timeout_seconds)
                              : settings.timeout;
  settings.silence = read_silence("ALLSUM_SILENCE", settings.silence);
  settings.host_silence =
      read_silence("ALLSUM_HOST_SILENCE", std::max(settings.host_silence, settings.silence));
  if (const Duration most = std::max(settings.timeout / 2, kLeastSilence); settings.silence > most) {
    log(LogLevel::kWarning,
        cat("a timeout of ", format_seconds(settings.timeout),
            " leaves no time to replace a silent reducer, so ALLSUM_SILENCE is lowered from ",
            format_seconds(settings.silence), " to ", format_seconds(most)));
    settings.silence = most;
  }
}

size_t read_count(const char* name, size_t fallback, size_t most) {
  const auto text = variable(name);
  return text ? config::parse_integer(name, *text, 1, static_cast<int64_t>(most)) : fallback;
}

void read_chunk_and_window(CoreSettings& settings) {
  // A call spends a few rounds, of one chunk for each reducer, filling and emptying the pipeline.
  if (settings.reducers.size() > 8) settings.chunk_bytes /= 2;
  if (const auto text = variable("ALLSUM_CHUNK")) {
    settings.chunk_bytes = config::parse_bytes("ALLSUM_CHUNK", *text);
    if (settings.chunk_bytes < proto::kMinChunkBytes || settings.chunk_bytes > proto::kMaxChunkBytes ||
        settings.chunk_bytes % 8 != 0) {
      config::reject("ALLSUM_CHUNK", *text, "a multiple of 8 bytes, up to 1M");
    }
  }
  settings.window = std::min<size_t>(kDefaultWindowBytes / settings.chunk_bytes, 4096);
  if (const auto text = variable("ALLSUM_WINDOW")) {
    settings.window = config::parse_bytes("ALLSUM_WINDOW", *text) / settings.chunk_bytes;
    if (settings.window == 0 || settings.window > kMaxWindow) {
      config::reject("ALLSUM_WINDOW", *text,
                     cat("the size of 1 to ", kMaxWindow, " chunks of ", format_bytes(settings.chunk_bytes)));
    }
  }
}

void read_lanes_and_threads(CoreSettings& settings) {
  // A reducer's thread takes in about 10 Gbit/s, so each rank with a link of 100 needs ten somewhere in the
  // pool. The upper bound spares the host process's descriptors.
  const size_t pool_size = settings.reducers.size();
  const size_t all_lanes = std::clamp<size_t>(10 * settings.world_size, 32, 256);
  settings.lanes = read_count("ALLSUM_LANES", std::clamp<size_t>(all_lanes / pool_size, 4, proto::kMaxLanes),
                              proto::kMaxLanes);
  const size_t threads =
      read_count("ALLSUM_THREADS", std::clamp<size_t>(config::usable_cpus() / 4, 1, 16), 256);
  settings.io_threads = std::min(threads, pool_size * settings.lanes);
}

// Counted for each rank, so that it also works where ranks are threads of one process.
struct Ordinal {
  std::string job;
  uint16_t rank = 0;
  Ordinal* older = nullptr;
  uint64_t next = 0;
};

// A forked child counts on from its parent, so the list grows by single stores and is whole at any fork.
constinit std::atomic<Ordinal*> ordinals = nullptr;
constinit config::PerProcessMutex ordinals_mutex;

uint64_t next_ordinal(const std::string& job, uint16_t rank) {
  const auto lock = ordinals_mutex.lock();
  Ordinal* ordinal = ordinals;
  while (ordinal != nullptr && (ordinal->rank != rank || ordinal->job != job)) ordinal = ordinal->older;
  if (ordinal == nullptr) ordinals = ordinal = new Ordinal{job, rank, ordinals};
  return ordinal->next++;
}

std::string read_job(const allsum_options& options, uint16_t rank) {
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
  if (job->size() > kMaxUsersJobName) config::reject("ALLSUM_JOB", *job, "a name of at most 200 bytes");
  return cat(*job, "/", config::restarts_from_environment(), "/", next_ordinal(*job, rank));
}

bool read_logs_info() {
  const std::string text = variable("ALLSUM_LOG_LEVEL").value_or("warning");
  const std::string word = config::lower_case(text);
  if (word != "warning" && word != "info") config::reject("ALLSUM_LOG_LEVEL", text, "warning or info");
  return word == "info";
}

}  // namespace

RuntimeSettings read_config(const allsum_options& options) {
  warn_of_unknown_variables();  // first, since the NCCL plugin gets it from a creation that fails
  RuntimeSettings result{.pool = read_pool(options),
                         .credentials = read_credentials(options),
                         .socket_tuning = net::socket_tuning_from_environment(),
                         .logs_info = read_logs_info()};
  CoreSettings& settings = result.settings;
  for (const config::Endpoint& endpoint : result.pool) settings.reducers.push_back(to_string(endpoint));
  read_placement(options, settings);
  read_chunk_and_window(settings);
  read_lanes_and_threads(settings);
  settings.balances = config::parse_switch("ALLSUM_BALANCE", variable("ALLSUM_BALANCE").value_or("1"));
  // TLS does not hide the amount of traffic, which would tell how much of the data is zero.
  settings.skips_zeros = config::parse_switch(
      "ALLSUM_SKIP_ZEROS", variable("ALLSUM_SKIP_ZEROS").value_or(result.credentials.encrypt ? "0" : "1"));
  settings.fp32_wire = read_wire(options);
  read_times(options, settings);
  settings.rank_incarnation = net::random_id();
  // Last, so that a rejected setting does not use up an ordinal.
  settings.job = read_job(options, settings.rank);
  return result;
}

}  // namespace allsum::client
