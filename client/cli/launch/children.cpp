#include "client/cli/launch/children.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>
#include <thread>

#include "common/base/text.hpp"
#include "common/net/socket.hpp"

namespace allsum::cli {
namespace {

using namespace std::chrono_literals;

// The line is "PID (NAME) STATE PARENT ...", where NAME may hold anything. 0 if the process has gone.
pid_t parent_of(const std::filesystem::path& process) {
  std::string stat;
  std::getline(std::ifstream(process / "stat"), stat, '\0');
  char state = 0;
  pid_t parent = 0;
  std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
  return parent;
}

}  // namespace

// Scans all of /proc, since not every kernel has /proc/self/task/*/children.
std::set<pid_t> children(const std::set<pid_t>& except) {
  std::set<pid_t> found;
  const pid_t self = getpid();
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const pid_t pid = std::atoi(entry.path().filename().c_str());
    if (pid > 0 && !except.contains(pid) && parent_of(entry.path()) == self) found.insert(pid);
  }
  return found;
}

void kill_descendants(const std::set<pid_t>& spared) {
  // There is a deadline, since a process that has changed its user, or is stuck in a driver, may never end.
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (std::chrono::steady_clock::now() < deadline) {
    const std::set<pid_t> left = children(spared);
    if (left.empty()) return;
    for (const pid_t pid : left) kill(pid, SIGKILL);
    std::this_thread::sleep_for(2ms);
    for (const pid_t pid : left) waitpid(pid, nullptr, WNOHANG);
  }
}

int shell_status(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

std::string describe_end(int wait_status) {
  if (WIFEXITED(wait_status)) return cat("exited with status ", WEXITSTATUS(wait_status));
  const int number = WTERMSIG(wait_status);
  return cat("was killed by signal ", number, " (", strsignal(number), ")");
}

CannotExecute::CannotExecute(const std::string& program, int error)
    : std::runtime_error(cat("cannot run ", quote(program), ": ", net::error_text(error))),
      status(error == ENOENT ? 127 : 126) {}

void execute(std::vector<std::string> program) {
  std::vector<char*> words(program.size() + 1);
  for (size_t i = 0; i < program.size(); ++i) words[i] = program[i].data();
  execvp(program[0].c_str(), words.data());
  throw CannotExecute(program[0], errno);
}

pid_t fork_process() {
  std::fflush(nullptr);
  const pid_t pid = fork();
  if (pid < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  return pid;
}

}  // namespace allsum::cli
