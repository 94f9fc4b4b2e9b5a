#include "client/cli/launch/supervisor.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <sstream>
#include <system_error>

#include "client/cli/command.hpp"
#include "common/base/text.hpp"
#include "common/config/settings.hpp"
#include "common/net/clock.hpp"

namespace allsum::cli {
namespace {

using namespace std::chrono_literals;

constexpr size_t kLogTailBytes = 16384;

sigset_t watched_signals() {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD})
    sigaddset(&set, number);
  return set;
}

// A shell goes on with its script after Ctrl-C unless the command dies of the signal itself.
void die_of_interrupt() {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGINT);
  sigprocmask(SIG_UNBLOCK, &set, nullptr);
  raise(SIGINT);
}

// The main loop of the process that the user started. A relayed signal's value says if the terminal sent it.
int relay(pid_t supervisor, const std::set<pid_t>& inherited_children) {
  const sigset_t watched = watched_signals();
  for (bool interrupted = false;;) {
    siginfo_t info{};
    const int number = sigwaitinfo(&watched, &info);
    interrupted = interrupted || number == SIGINT;
    if (number > 0 && number != SIGCHLD) {
      const bool from_terminal = info.si_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT);
      sigqueue(supervisor, number, {.sival_int = from_terminal});
    }
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (pid != supervisor) continue;
      if (WIFSIGNALED(status)) {
        kill_descendants(inherited_children);
        say("the supervising process " + describe_end(status), Severity::kError);
      }
      if (interrupted && shell_status(status) == 128 + SIGINT) die_of_interrupt();
      return shell_status(status);
    }
  }
}

// Returns the non-blocking read end and the write end. The write end is a plain int, since a forked child
// closes every Fd.
std::pair<net::Fd, int> open_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category(), "pipe");
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return {net::Fd(ends[0]), ends[1]};
}

// Closes `pipe` at its end, so that poll stops reporting it.
std::string read_available(net::Fd& pipe) {
  std::string text;
  for (std::array<char, PIPE_BUF> block{}; pipe;) {
    const ssize_t size = read(pipe.get(), block.data(), block.size());
    if (size < 0) break;
    if (size == 0) pipe = {};
    text.append(block.data(), static_cast<size_t>(size));
  }
  return text;
}

void redirect_to_nothing(int fd) {
  const int nothing = open("/dev/null", O_RDWR);
  if (nothing < 0 || nothing == fd) return;
  dup2(nothing, fd);
  close(nothing);
}

}  // namespace

int Supervisor::run(AfterFailure rule, const std::function<int(Supervisor&)>& job) {
  // Closed standard descriptors are filled, or one of our pipes could take their numbers.
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(fd, F_GETFD) < 0) redirect_to_nothing(fd);
  }
  Origin origin{.pid = getpid(), .group = getpgrp()};
  sigset_t blocked = watched_signals();
  // Writing to a closed pipe, or to the terminal from a background group, must not stop the clean-up.
  for (const int number : {SIGPIPE, SIGTTOU}) sigaddset(&blocked, number);
  sigprocmask(SIG_BLOCK, &blocked, &origin.mask);
  signal(SIGCHLD, SIG_DFL);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const std::set<pid_t> inherited_children = children();
  if (const pid_t supervisor = fork_process()) return relay(supervisor, inherited_children);

  int status = 1;
  try {
    Supervisor supervisor(origin, rule);
    status = job(supervisor);
  } catch (const std::exception& error) {
    say(error.what(), Severity::kError);
    status = exit_status_of(error);
  }
  kill_descendants();
  std::exit(status);
}

Supervisor::Supervisor(const Origin& origin, AfterFailure rule) : origin_(origin), job_outcome_(rule) {
  setpgid(0, 0);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  prctl(PR_SET_PDEATHSIG, SIGCHLD);  // only to wake handle_events
  const sigset_t watched = watched_signals();
  signals_ = net::Fd(signalfd(-1, &watched, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signals_) throw std::system_error(errno, std::generic_category(), "signalfd");
  std::tie(errors_, error_sink_) = open_pipe();
  fcntl(error_sink_, F_SETFL, O_NONBLOCK);
}

pid_t Supervisor::spawn(const Variables& variables, const std::function<int()>& body) {
  const pid_t supervisor = getpid();
  if (const pid_t child = fork_process()) return child;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != supervisor) _exit(1);
  for (const auto& [name, value] : variables) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  sigprocmask(SIG_SETMASK, &origin_.mask, nullptr);
  int status = 1;
  try {
    status = body();
  } catch (const std::exception& error) {
    status = exit_status_of(error);
    const std::string line = printable(error.what()).substr(0, PIPE_BUF - 1) + "\n";
    std::ignore = write(error_sink_, line.data(), line.size());
  }
  std::exit(status);
}

std::vector<std::string> Supervisor::start_reducers(int count, std::vector<std::string> command,
                                                    const Variables& variables) {
  std::set<pid_t> started;
  for (int i = 0; i < count; ++i) {
    auto log = open_pipe();
    auto ready = open_pipe();
    const pid_t pid = spawn(variables, [&]() -> int {
      redirect_to_nothing(STDIN_FILENO);
      dup2(log.second, STDOUT_FILENO);
      dup2(log.second, STDERR_FILENO);
      command.insert(command.end(), {"--ready-fd", cat(dup(ready.second))});  // the copy survives exec
      execute(command);
    });
    started.insert(pid);
    close(log.second);
    close(ready.second);
    reducers_[pid] = {.log = std::move(log.first), .ready = std::move(ready.first)};
  }
  const auto deadline = Clock::now() + 60s;
  const auto starting = [](const auto& entry) { return entry.second.address.empty(); };
  while (!early_status_ && std::ranges::any_of(reducers_, starting)) {
    if (Clock::now() > deadline) throw std::runtime_error("allsum-server did not start listening in 60 s");
    handle_events(1s);
  }
  std::vector<std::string> addresses;
  for (const auto& [pid, reducer] : reducers_) {
    if (started.contains(pid)) addresses.push_back(reducer.address);
  }
  return addresses;
}

void Supervisor::start_worker(const std::string& name, Variables variables,
                              const std::function<int()>& body) {
  if (!workers_started_) handle_events(0ms);
  if (early_status_) return;
  const uint64_t key = job_outcome_.add_worker();
  variables[config::kSettings.run_socket.name] = reports_.variable(key);
  const pid_t pid = spawn(variables, [&] {
    setpgid(0, origin_.group);
    if (workers_started_) redirect_to_nothing(STDIN_FILENO);
    return body();
  });
  workers_[pid] = {name, key};
  workers_started_ = true;
}

int Supervisor::finish(Seconds grace) {
  while (!workers_.empty() && !job_outcome_.has_failure()) handle_events(1s);
  wait_for_regrouping(grace);
  while (!workers_.empty() && job_outcome_.outlives_failures()) handle_events(1s);
  const int status = early_status_.value_or(job_outcome_.exit_status());
  ending_ = true;
  terminate(grace, true);
  terminate(5s, false);
  hear_reports();
  return status;
}

// The survivors of an ordinary job end by themselves meanwhile, once a call tells them of the loss.
void Supervisor::wait_for_regrouping(Seconds grace) {
  const auto deadline = Clock::now() + grace;
  while (!workers_.empty() && !interrupted_ && job_outcome_.may_regroup() &&
         !job_outcome_.outlives_failures()) {
    if (Clock::now() > deadline)
      return say("ending the other ranks, which have not gone on without it; --keep-going would leave them");
    handle_events(50ms);
  }
}

void Supervisor::terminate(Seconds grace, bool spare_reducers) {
  const auto deadline = Clock::now() + grace;
  // A worker that was given the user's signal is already on its way out, and a second could cut that short.
  std::set<pid_t> told;
  for (const auto& [pid, worker] : workers_) {
    if (interrupted_) told.insert(pid);
  }
  std::set<pid_t> spared;
  while (true) {
    spared.clear();
    for (const auto& [pid, reducer] : reducers_) {
      if (spare_reducers) spared.insert(pid);
    }
    const std::set<pid_t> left = children(spared);
    if (left.empty()) return;
    if (Clock::now() > deadline) break;
    for (const pid_t pid : left) {
      if (told.insert(pid).second) kill(pid, SIGTERM);
    }
    handle_events(50ms);
  }
  kill_descendants(spared);
  workers_.clear();
}

void Supervisor::handle_events(std::chrono::milliseconds limit) {
  std::vector<pollfd> sources = {{signals_.get(), POLLIN, 0}, {reports_.descriptor(), POLLIN, 0}};
  for (const auto& [pid, reducer] : reducers_)
    sources.insert(sources.end(), {{reducer.log.get(), POLLIN, 0}, {reducer.ready.get(), POLLIN, 0}});
  poll(sources.data(), sources.size(), static_cast<int>(limit.count()));
  if (getppid() != origin_.pid) {
    kill_descendants();
    _exit(1);
  }
  for (auto& [pid, reducer] : reducers_) reducer.read_pipes();
  for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof info) > 0;) {
    if (info.ssi_signo != SIGCHLD) forward_signal(static_cast<int>(info.ssi_signo), info.ssi_int != 0);
  }
  reap();
  hear_reports();  // last, so that all reports of a worker that has ended are in
}

void Supervisor::hear_reports() {
  while (const auto report = reports_.receive()) {
    job_outcome_.hear(*report);
    if (report->kind == host::RunReport::kUsage && job_outcome_.knows(report->key))
      usage_.hear(report->process, report->usage, net::now());
  }
}

void Supervisor::forward_signal(int signal, bool from_terminal) {
  struct sigaction inherited{};
  sigaction(signal, nullptr, &inherited);
  // A signal that we inherited as ignored, as under nohup, is not a request to end.
  if (signal != SIGUSR1 && signal != SIGUSR2 && inherited.sa_handler != SIG_IGN) {
    interrupted_ = true;
    if (!workers_started_) early_status_ = 128 + signal;
  }
  for (const auto& [pid, worker] : workers_) {
    const bool has_it = from_terminal && getpgid(pid) == origin_.group;
    if (!has_it) kill(pid, signal);
  }
}

void Supervisor::reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (const auto worker = workers_.extract(pid)) worker_ended(worker.mapped(), status);
    const auto entry = reducers_.extract(pid);
    if (!entry) continue;
    ReducerProcess& reducer = entry.mapped();
    reducer.read_pipes();
    // Slurm sends its SIGTERM to the reducers too.
    if ((ending_ || interrupted_) && shell_status(status) == 0) continue;
    if (!reducer.address.empty()) {
      // An own reducer's report starts with its secret.
      say(cat("the reducer at ", reducer.address.substr(reducer.address.find('@') + 1), " ",
              describe_end(status)));
      std::istringstream log(reducer.log_tail);
      for (std::string line; std::getline(log, line);) say(line);
    } else if (!early_status_) {
      throw std::runtime_error(
          cat("allsum-server ", describe_end(status), ": ", config::trim(reducer.log_tail)));
    }
  }
}

void Supervisor::worker_ended(const Worker& worker, int wait_status) {
  const int status = shell_status(wait_status);
  if (status == 0) return;
  // In a job that ends with its first failure, later errors are only its consequences.
  const bool is_news = !job_outcome_.has_failure() || job_outcome_.outlives_failures() ||
                       (status == 128 + SIGKILL && !ending_);
  job_outcome_.note_failure(worker.key, status);
  if (!is_news || interrupted_ || status == 128 + SIGPIPE) return;
  if (const std::string thrown = read_available(errors_); !thrown.empty() && WIFEXITED(wait_status)) {
    say(thrown.substr(0, thrown.find('\n')), Severity::kError);
  } else if (!worker.name.empty()) {
    say(cat(worker.name, " ", describe_end(wait_status)), Severity::kError);
  }
}

void Supervisor::ReducerProcess::read_pipes() {
  // The line is shorter than PIPE_BUF, so it arrives whole.
  if (const std::string line = read_available(ready); !line.empty()) address = config::trim(line);
  log_tail += read_available(log);
  if (log_tail.size() > kLogTailBytes)
    log_tail.erase(0, log_tail.find('\n', log_tail.size() - kLogTailBytes) + 1);
}

}  // namespace allsum::cli
