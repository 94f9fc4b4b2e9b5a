// Runs workers and reducers as children, and lets nothing outlive the command.
//
// A process cannot clean up after its own SIGKILL, so there are two. The one that the user started only
// relays signals and the exit status. Its child, the supervisor, does the work from a process group of its
// own. Both are subreapers, and whichever survives the other kills all that is left. If both get SIGKILL
// at once, the kernel ends the workers and reducers, but not the workers' children.
//
// Workers stay in the user's process group, so the terminal treats them as if they had been started directly.
// Reducers do not, so that they go on serving a job that saves its state on Ctrl-C. A worker gets a signal
// twice if `kill` sends it to the whole group.
#pragma once

#include <chrono>
#include <csignal>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/command.hpp"
#include "client/cli/launch/children.hpp"
#include "client/cli/launch/job_outcome.hpp"
#include "client/cli/launch/run_usage.hpp"
#include "common/net/fd.hpp"

namespace allsum::cli {

// Changes to our environment. An empty optional removes a variable.
using Variables = std::map<std::string, std::optional<std::string>>;

class Supervisor {
 public:
  // Calls `job` in the supervisor, and gives what that returns. This process must have only one thread.
  static int run(AfterFailure rule, const std::function<int(Supervisor&)>& job);

  // Starts `count` times `command`, an allsum-server, and gives what they report once all listen.
  std::vector<std::string> start_reducers(int count, std::vector<std::string> command,
                                          const Variables& variables);

  // Calls `body` in a child. Only the first worker gets our standard input. A `name` is for reporting its
  // failure; of the exceptions that bodies throw, only the first is shown.
  void start_worker(const std::string& name, Variables variables, const std::function<int()>& body);

  // Waits until all workers have ended or one has failed for good, ends everything else, and gives the exit
  // status.
  int finish(Seconds grace);

  bool is_pool_surely_unused() const { return reports_.descriptor() >= 0 && !job_outcome_.has_used_pool(); }
  proto::Usage usage() const { return usage_.total(); }

 private:
  struct ReducerProcess {
    void read_pipes();

    net::Fd log;
    net::Fd ready;         // its --ready-fd
    std::string log_tail;  // shown only if it fails, since the workers report all that concerns them
    std::string address;   // empty until it listens
  };
  struct Worker {
    std::string name;
    uint64_t key;  // in its reports
  };
  // What a worker would have inherited had the user started it.
  struct Origin {
    pid_t pid;
    pid_t group;
    sigset_t mask;
  };

  Supervisor(const Origin& origin, AfterFailure rule);

  pid_t spawn(const Variables& variables, const std::function<int()>& body);
  void handle_events(std::chrono::milliseconds limit);
  void forward_signal(int signal, bool from_terminal);
  void hear_reports();
  void reap();
  void worker_ended(const Worker& worker, int wait_status);
  void wait_for_regrouping(Seconds grace);
  void terminate(Seconds grace, bool spare_reducers);

  Origin origin_;
  net::Fd signals_;
  net::Fd errors_;       // a pipe of the texts of children's exceptions
  int error_sink_ = -1;  // its other end, which children keep
  std::map<pid_t, ReducerProcess> reducers_;
  std::map<pid_t, Worker> workers_;
  host::RunSocket reports_;
  JobOutcome job_outcome_;
  RunUsage usage_;
  std::optional<int> early_status_;  // of a signal that came before the workers had started
  bool workers_started_ = false;
  bool interrupted_ = false;
  bool ending_ = false;
};

}  // namespace allsum::cli
