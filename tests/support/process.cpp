#include "tests/support/process.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <thread>

#include "common/base/text.hpp"

namespace allsum::test {
namespace {

net::Fd open_capture() {
  net::Fd file(memfd_create("output", MFD_CLOEXEC));
  if (!file || fcntl(file.get(), F_SETFL, O_APPEND) != 0) throw std::runtime_error("cannot capture output");
  return file;
}

std::string contents(const net::Fd& file) { return read_file("/proc/self/fd/" + std::to_string(file.get())); }

}  // namespace

std::string built(const std::string& path) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / path;
}

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

void wait_until(const std::string& what, const std::function<bool()>& condition, Seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("gave up waiting for " + what);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

Process::Process(const std::vector<std::string>& command, const Environment& environment)
    : out_(open_capture()), err_(open_capture()) {
  std::vector<std::string> words = {"/usr/bin/env"};
  for (const auto& [name, value] : environment) words.push_back(cat(name, "=", value));
  words.insert(words.end(), command.begin(), command.end());
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
  // Copies, since a child closes every Fd.
  const int out = fcntl(out_.get(), F_DUPFD_CLOEXEC, 3);
  const int err = fcntl(err_.get(), F_DUPFD_CLOEXEC, 3);
  pid_ = fork();
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    execv(argv[0], argv.data());
    _exit(127);
  }
  close(out);
  close(err);
  if (pid_ < 0) throw std::runtime_error("cannot start " + command[0]);
}

Process::~Process() {
  if (status_) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Process::signal(int number) const {
  if (status_) return;
  kill(pid_, number);
  if (siginfo_t info{}; number == SIGSTOP) waitid(P_PID, pid_, &info, WSTOPPED | WEXITED | WNOWAIT);
}

bool Process::running() {
  int status = 0;
  if (!status_ && waitpid(pid_, &status, WNOHANG) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return !status_;
}

int Process::wait() {
  try {
    wait_until("a process to end", [this] { return !running(); }, Seconds(120));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(error.what() + ("; it printed:\n" + out() + err()));
  }
  return *status_;
}

std::string Process::out() const { return contents(out_); }
std::string Process::err() const { return contents(err_); }

void Process::wait_for_output(const std::string& text) {
  const auto shown = [&] { return (out() + err()).find(text) != std::string::npos; };
  wait_until("the output " + text, [&] { return shown() || !running(); });
  if (!shown()) throw std::runtime_error("a process ended without printing " + text + ":\n" + out() + err());
}

ScopedEnvironment::ScopedEnvironment(const Environment& variables) {
  for (const auto& [name, value] : variables) {
    const char* old = std::getenv(name.c_str());
    before_[name] = old != nullptr ? std::optional<std::string>(old) : std::nullopt;
    setenv(name.c_str(), value.c_str(), 1);
  }
}

ScopedEnvironment::~ScopedEnvironment() {
  for (const auto& [name, value] : before_)
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
}

}  // namespace allsum::test
