// allsum-server: reads its settings, serves until SIGTERM or SIGINT, and hands its jobs over.
#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <climits>
#include <csignal>
#include <system_error>

#include "common/base/text.hpp"
#include "common/config/cluster_spec.hpp"
#include "common/config/environment.hpp"
#include "common/config/machine.hpp"
#include "common/config/own_reducer.hpp"
#include "common/config/values.hpp"
#include "common/reduce/reduce.hpp"
#include "server/runtime/control_thread.hpp"
#include "server/runtime/log.hpp"

namespace allsum::server {
namespace {

constexpr std::chrono::seconds kHandOverLimit(2);

// The flags as text. common/config's parsers read them, so that flags and variables accept the same forms.
struct Flags {
  std::optional<std::string> listen;
  std::optional<std::string> threads;
  std::string memory = cat(config::usable_memory() / 2 >> 20, "M");
  std::string max_jobs = "1024";
  std::string log_level = "info";
  std::string log_format = config::cluster_is_described() ? "json" : "text";
  std::optional<std::string> metrics;
  std::optional<std::string> token_file;
  std::optional<std::string> ready_fd;
  bool own = false;
  bool while_stdin_open = false;
  bool no_auth = false;
  bool require_encryption = false;
};

void declare(CLI::App& app, Flags& flags) {
  const auto option = [&app](const char* name, const char* type, auto& value, const char* help) {
    return app.add_option(name, value, help)->type_name(type);
  };
  option("--listen", "HOST:PORT", flags.listen,
         "Where workers connect (127.0.0.1:29600, or as CLUSTER_SPEC says); port 0 picks a free one");
  option("--threads", "N", flags.threads,
         "Threads that sum (one for each CPU, or a quarter of that with --own)");
  option("--memory", "SIZE", flags.memory, "Jobs that would take the process past this are refused")
      ->capture_default_str();
  option("--max-jobs", "N", flags.max_jobs, "Communicators served at once")->capture_default_str();
  option("--metrics", "HOST:PORT", flags.metrics, "Serve /metrics, /healthz and /readyz here");
  option("--token-file", "PATH", flags.token_file,
         "The pool's secret, in place of ALLSUM_TOKEN or ALLSUM_TOKEN_FILE");
  option("--log-level", "LEVEL", flags.log_level, "debug, info, warning or error")->capture_default_str();
  option("--log-format", "FORMAT", flags.log_format, "text, or json with a severity")->capture_default_str();
  option("--ready-fd", "N", flags.ready_fd,
         "Once listening, write the address, and any of --metrics, to this descriptor as one line");
  app.add_flag("--own", flags.own,
               "Be a worker's own reducer: take a free port and a new secret, and report both on --ready-fd");
  app.add_flag("--while-stdin-open", flags.while_stdin_open,
               "End once standard input has, and no job is left");
  app.add_flag("--no-auth", flags.no_auth, "Allow listening beyond loopback with no token");
  app.add_flag("--require-encryption", flags.require_encryption,
               "Refuse workers that do not set ALLSUM_ENCRYPT=1");
  app.set_version_flag("--version", "allsum-server " ALLSUM_VERSION);
}

LogLevel parse_level(const std::string& text) {
  constexpr std::array kNames = {"debug", "info", "warning", "error"};
  const auto* name = std::find(kNames.begin(), kNames.end(), config::lower_case(text));
  if (name == kNames.end()) config::reject("--log-level", text, "debug, info, warning or error");
  return static_cast<LogLevel>(name - kNames.begin());
}

bool wants_json(const std::string& format) {
  const std::string word = config::lower_case(format);
  if (word != "text" && word != "json") config::reject("--log-format", format, "text or json");
  return word == "json";
}

int parse_ready_fd(const std::string& text) {
  const int fd = static_cast<int>(config::parse_integer("--ready-fd", text, 0, INT_MAX));
  const int mode = fcntl(fd, F_GETFL);
  if (mode < 0 || (mode & O_ACCMODE) == O_RDONLY) {
    config::reject("--ready-fd", text, "a descriptor that is open for writing");
  }
  return fd;
}

void report_ready(int fd, const std::string& addresses) {
  if (dprintf(fd, "%s\n", addresses.c_str()) < 0) {
    throw std::system_error(errno, std::generic_category(), cat("cannot write to --ready-fd ", fd));
  }
  if (fd > STDERR_FILENO) {
    close(fd);
  } else {
    // A standard descriptor's number must stay taken, or a socket could get it and receive the log.
    dup2(net::Fd(open("/dev/null", O_RDWR | O_CLOEXEC)).get(), fd);
  }
}

ReducerSettings settings_of(const Flags& flags, const std::optional<config::ClusterSpec>& cluster) {
  ReducerSettings settings;
  const size_t cpus = flags.own ? config::cpus_beside_workers() : std::min<size_t>(config::usable_cpus(), 64);
  settings.threads = flags.threads ? config::parse_integer("--threads", *flags.threads, 1, 1024) : cpus;
  settings.memory = config::parse_bytes("--memory", flags.memory);
  if (settings.memory < 1 << 20) config::reject("--memory", flags.memory, "at least 1M");
  settings.jobs = config::parse_integer("--max-jobs", flags.max_jobs, 1, 1 << 20);
  settings.descriptors = config::raise_descriptor_limit();
  settings.credentials = {flags.token_file ? config::read_token_file("--token-file", *flags.token_file)
                                           : config::token_from_environment(),
                          flags.require_encryption};
  if (cluster && settings.credentials.token.empty() && !flags.no_auth) {
    settings.credentials.token = derived_token(*cluster);
    log(LogLevel::kInfo,
        cat("no token was given, so it is derived from ", cluster->source, " and the job's id"));
  }
  if (flags.require_encryption && settings.credentials.token.empty()) {
    throw std::invalid_argument(
        "--require-encryption needs a token as its key; set ALLSUM_TOKEN or --token-file");
  }
  return settings;
}

net::Fd open_port(const char* flag, const std::string& text, uint16_t default_port, bool beyond_loopback) {
  const config::Endpoint endpoint = config::parse_endpoint(flag, text, default_port);
  const std::string setting = cat(flag, " ", config::to_string(endpoint), ": ");
  try {
    const net::Address address = net::resolve(endpoint).front();
    if (!beyond_loopback && !net::is_loopback(address)) {
      throw std::invalid_argument(
          setting +
          "other machines could connect and there is no token; set ALLSUM_TOKEN, or pass --no-auth");
    }
    return net::listen_on(address);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(setting + error.what());
  }
}

// Listens on every address, since this replica's own name may not resolve yet.
net::Fd open_port_of(const config::ClusterSpec& cluster) {
  if (cluster.role != config::ClusterSpec::Role::kReducer) {
    throw std::invalid_argument(cat("task.type in ", cluster.source,
                                    " is not the reducers' pool; put this image in the third worker pool "
                                    "(workerpool2), or pass --listen"));
  }
  const config::Endpoint endpoint{net::every_address(), cluster.reducers[cluster.index].port};
  return open_port(cluster.source.c_str(), to_string(endpoint), endpoint.port, true);
}

// A pipe on standard input ends when the process that holds its other end does, even by SIGKILL. Other ranks
// of that host may still be at work then.
void wait_for_the_end(const Flags& flags, const sigset_t& stop_signals, ControlThread& reducer) {
  const net::Fd signals(signalfd(-1, &stop_signals, SFD_CLOEXEC));
  if (!signals) throw std::system_error(errno, std::generic_category(), "signalfd");
  std::array<pollfd, 2> entries = {
      {{signals.get(), POLLIN, 0}, {flags.while_stdin_open ? STDIN_FILENO : -1, POLLIN, 0}}};
  for (bool has_input_ended = false; entries[0].revents == 0 && !(has_input_ended && reducer.is_idle());) {
    poll(entries.data(), has_input_ended ? 1 : 2, has_input_ended ? 100 : -1);
    std::array<char, 256> ignored{};
    has_input_ended = has_input_ended ||
                      (entries[1].revents != 0 && read(STDIN_FILENO, ignored.data(), ignored.size()) <= 0);
  }
}

void serve(const Flags& flags, const sigset_t& stop_signals) {
  set_log_json(wants_json(flags.log_format));
  set_log_level(parse_level(flags.log_level));
  // Checked before anything is opened, since a descriptor of our own could take an unused number.
  const int ready_fd = flags.ready_fd ? parse_ready_fd(*flags.ready_fd) : -1;
  if (flags.own && !flags.ready_fd)
    throw std::invalid_argument("--own needs --ready-fd, to report its secret");
  const std::optional<config::ClusterSpec> cluster =
      flags.own ? std::nullopt : config::cluster_from_environment();
  ReducerSettings settings = settings_of(flags, cluster);
  const std::string secret =
      flags.own ? to_hex(random_value<std::array<uint8_t, proto::kMaxSecret / 2>>()) : "";
  if (flags.own) settings.credentials.token = secret + config::shared_token(settings.credentials.token);
  const std::string usual_address = flags.own ? config::to_string({net::every_address(), 0}) : "127.0.0.1";
  const bool has_token = !settings.credentials.token.empty();
  net::Fd listener = cluster && !flags.listen ? open_port_of(*cluster)
                                              : open_port("--listen", flags.listen.value_or(usual_address),
                                                          proto::kDefaultPort, has_token || flags.no_auth);
  net::Fd metrics =
      flags.metrics ? open_port("--metrics", *flags.metrics, proto::kDefaultPort + 1, true) : net::Fd();

  const std::string address = net::to_string(net::local_address(listener));
  const std::string metrics_address = metrics ? net::to_string(net::local_address(metrics)) : "";
  ControlThread reducer(settings, std::move(listener), std::move(metrics));
  if (flags.metrics) announce("metrics on " + metrics_address);
  announce(cat("listening on ", address, " (version " ALLSUM_VERSION ", protocol ", proto::kVersion, ", ",
               settings.threads, " threads, ", format_bytes(settings.memory), ", ", reduce::instruction_set(),
               has_token ? ", token)" : ", no token)"));
  if (flags.ready_fd)
    report_ready(ready_fd,
                 cat(secret, flags.own ? "@" : "", address, flags.metrics ? " " : "", metrics_address));

  wait_for_the_end(flags, stop_signals, reducer);
  log(LogLevel::kInfo, "handing over and shutting down");
  reducer.drain(kHandOverLimit);
}

}  // namespace
}  // namespace allsum::server

int main(int argc, char** argv) try {
  // The signals are blocked and read from a descriptor. That also works in process 1, which ignores signals
  // that have no handler.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  (void)std::signal(SIGPIPE, SIG_IGN);
  // A fixed threshold makes glibc give a finished job's buffers and stacks back to the system.
  mallopt(M_MMAP_THRESHOLD, 64 << 10);

  allsum::server::set_log_json(allsum::config::cluster_is_described());
  CLI::App app("A reducer: it sums the chunks that allsum's workers send it, for any number of jobs.",
               "allsum-server");
  allsum::server::Flags flags;
  allsum::server::declare(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ExtrasError&) {
    // CLI11's own message lists them backwards.
    throw std::invalid_argument("unknown argument " + allsum::quote(app.remaining().at(0)) + "; see --help");
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument(error.what());
  }
  allsum::server::serve(flags, stop_signals);
  return 0;
} catch (const std::exception& error) {
  allsum::server::log_fatal(error.what());
  return dynamic_cast<const std::invalid_argument*>(&error) != nullptr ? 2 : 1;
}
