#include "tests/support/process.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <stdexcept>
#include <thread>

namespace allsum::test {
namespace {

net::Fd open_capture() {
  net::Fd file(memfd_create("output", MFD_CLOEXEC));
  if (!file || fcntl(file.get(), F_SETFL, O_APPEND) != 0) throw std::runtime_error("cannot capture output");
  return file;
}

std::string contents(const net::Fd& file) {
  std::string text;
  std::array<char, 65536> block{};
  for (;;) {
    const ssize_t size = pread(file.get(), block.data(), block.size(), static_cast<off_t>(text.size()));
    if (size <= 0) return text;
    text.append(block.data(), static_cast<size_t>(size));
  }
}

std::vector<char*> pointers(std::vector<std::string>& strings) {
  std::vector<char*> result(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) result[i] = strings[i].data();
  return result;
}

}  // namespace

std::string built(const std::string& path) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / path;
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
  std::vector<std::string> words = command;
  std::vector<std::string> variables;
  for (const auto& [name, value] : environment)
    variables.push_back(std::string(name).append("=").append(value));
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!environment.contains(text.substr(0, text.find('=')))) variables.push_back(text);
  }
  const std::vector<char*> argv = pointers(words);
  const std::vector<char*> envp = pointers(variables);
  // Copies, since a child closes every Fd.
  const int out = fcntl(out_.get(), F_DUPFD_CLOEXEC, 3);
  const int err = fcntl(err_.get(), F_DUPFD_CLOEXEC, 3);
  pid_ = fork();
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    execvpe(argv[0], argv.data(), envp.data());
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

int Process::wait(Seconds limit) {
  try {
    wait_until("a process to end", [this] { return !running(); }, limit);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(error.what() + ("; it printed:\n" + out() + err()));
  }
  return *status_;
}

std::string Process::out() const { return contents(out_); }
std::string Process::err() const { return contents(err_); }

void Process::wait_for_output(const std::string& text, Seconds limit) {
  const auto shown = [&] { return (out() + err()).find(text) != std::string::npos; };
  wait_until("the output " + text, [&] { return shown() || !running(); }, limit);
  if (!shown()) throw std::runtime_error("a process ended without printing " + text + ":\n" + out() + err());
}

ScopedEnvironment::ScopedEnvironment(Environment variables) : variables_(std::move(variables)) {
  for (const auto& [name, value] : variables_) setenv(name.c_str(), value.c_str(), 1);
}

ScopedEnvironment::~ScopedEnvironment() {
  for (const auto& [name, value] : variables_) unsetenv(name.c_str());
}

}  // namespace allsum::test
