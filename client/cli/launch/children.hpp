// Helpers for this process's children. Only direct children are signalled, since a child's id cannot be
// reused until we reap it. A subreaper still reaches all descendants, because each orphan becomes its child.
#pragma once

#include <sys/types.h>

#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace allsum::cli {

std::set<pid_t> children(const std::set<pid_t>& except = {});

// Kills and reaps children, and then the orphans that they leave, until only `spared` remain.
void kill_descendants(const std::set<pid_t>& spared = {});

// As a shell reports it: the exit status, or 128 plus the signal.
int shell_status(int wait_status);
// "exited with status 3", "was killed by signal 9 (Killed)"
std::string describe_end(int wait_status);

struct CannotExecute : std::runtime_error {
  CannotExecute(const std::string& program, int error);
  int status;  // 127 if it was not found and 126 otherwise, as in a shell
};

// Replaces this process, searching PATH. Throws CannotExecute.
[[noreturn]] void execute(std::vector<std::string> program);

// Flushes first, so that buffered output is not printed twice. Throws std::system_error.
pid_t fork_process();

}  // namespace allsum::cli
