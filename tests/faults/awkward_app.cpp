// awkward-app SCENARIO: a rank whose process does something awkward around its calls. Each call is a checked
// all-reduce of kCount values. It exits with 0 if the library coped.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netdb.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <functional>
#include <iostream>
#include <map>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "tests/faults/workload.hpp"

namespace allsum::test {
namespace {

constexpr size_t kCount = 5000;

void require(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error("not so: " + what);
}

void call(Communicator& comm) {
  const std::string difference = CheckedCall(comm, InputTable(comm.world_size()), {kCount}).finish();
  require(difference.empty(), "the result is right; " + difference);
}

// The test kills a reducer once this has printed "ready".
void call_across_failover(Communicator& comm, int output = STDOUT_FILENO) {
  call(comm);
  require(write(output, "ready\n", 6) == 6, "it can print");
  for (int32_t failed_over = 0; failed_over == 0;) {
    call(comm);
    failed_over = comm.counters().failovers > 0 ? 1 : 0;
    comm.allreduce(&failed_over, &failed_over, 1, ALLSUM_MIN);
  }
  call(comm);
}

// `child` is the result of a fork, which is made here unless one is given.
void in_child(const std::function<int()>& body, pid_t child = fork()) {
  if (child == 0) std::exit(body());
  int status = -1;
  require(child > 0 && waitpid(child, &status, 0) == child && status == 0, "the child ends well");
}

void fork_children() {
  Communicator comm;
  CheckedCall in_flight(comm, InputTable(comm.world_size()), {kCount});
  in_child([&] {
    const bool refused = allsum_barrier(comm.get()) == ALLSUM_INVALID_ARGUMENT;
    allsum_comm_abort(comm.get());
    allsum_comm_destroy(comm.get());
    return refused ? 0 : 1;
  });
  require(in_flight.finish().empty(), "the call in flight is right");
  const char* no_descriptors =
      "! ls -l /proc/self/fd/ | grep -E 'socket|eventfd|eventpoll' | grep -v ' [0-2] ->'";
  // NOLINTNEXTLINE(bugprone-command-processor): system() runs no fork handlers, so this shows close-on-exec
  require(std::system(no_descriptors) == 0, "a new program inherits no descriptor");
  call(comm);
}

int join_and_call() {
  Communicator comm;
  call(comm);
  return 0;
}

void use_in_forked_child() {
  Communicator parents;
  in_child(join_and_call);
  call(parents);
}

// Returns once the library has logged a line, and the callback has returned.
void provoke_warning(const char* unknown_variable) {
  setenv(unknown_variable, "1", 1);
  Options options;
  options.servers = ",";
  allsum_comm* comm = nullptr;
  require(allsum_comm_create(&options, &comm) == ALLSUM_INVALID_ARGUMENT, "an empty pool is refused");
}

void fork_beside_blocked_callback() {
  static std::atomic<int> lines = 0;
  static std::atomic<bool> released = false;
  allsum_set_log_callback(
      [](allsum_log_level, const char*, void*) {
        const bool is_first = lines++ == 0;
        lines.notify_all();
        if (is_first) released.wait(false);
      },
      nullptr);
  Communicator parents;
  std::thread(provoke_warning, "ALLSUM_MISSPELT").detach();
  lines.wait(0);
  in_child([] {
    provoke_warning("ALLSUM_MISSPELT_TOO");
    allsum_set_log_callback(nullptr, nullptr);
    join_and_call();
    return lines > 1 ? 0 : 1;
  });
  released = true;
  released.notify_all();
  call(parents);
}

void fork_in_callback() {
  static pid_t child = -1;
  allsum_set_log_callback(
      [](allsum_log_level, const char*, void*) {
        if (child < 0) child = fork();
      },
      nullptr);
  Communicator parents;
  provoke_warning("ALLSUM_MISSPELT");
  in_child(join_and_call, child);
  call(parents);
}

void die_leaving_a_child() {
  const Communicator comm;
  const pid_t child = fork();
  if (child == 0) {
    sleep(200);  // longer than the test waits; it ends this child by the id printed below
    _exit(0);
  }
  std::cout << child << '\n' << std::flush;
  (void)raise(SIGKILL);
}

void exit_after_calling() {
  Communicator comm;
  call(comm);
  std::exit(0);
}

void exit_while_calling() {
  Communicator comm;
  call(comm);  // or the exit could fail the creation of a slower rank
  const CheckedCall never_matched(comm, InputTable(comm.world_size()), {kCount});
  std::exit(0);
}

void destroy_after_main() {
  static std::optional<Communicator> comm;  // made before the library's exit hook, so destroyed after it
  call(comm.emplace());
}

std::atomic<int> alarms = 0;
std::atomic<bool> alarm_on_library_thread = false;

void take_signals() {
  struct sigaction action{};  // without SA_RESTART
  action.sa_handler = [](int) {
    ++alarms;
    if (gettid() != getpid()) alarm_on_library_thread = true;
  };
  sigaction(SIGALRM, &action, nullptr);
  const itimerval often{{0, 500}, {0, 500}};
  setitimer(ITIMER_REAL, &often, nullptr);
  Communicator comm;
  call_across_failover(comm);
  require(alarms > 0 && !alarm_on_library_thread, "only the application's thread takes its signals");
}

void keep_default_signals() {
  (void)std::signal(SIGPIPE, SIG_DFL);
  const auto handlers = [] {
    std::vector<void (*)(int)> found;
    for (int number = 1; number < SIGSYS; ++number) {
      struct sigaction action{};
      sigaction(number, nullptr, &action);
      found.push_back(action.sa_handler);
    }
    return found;
  };
  const auto before = handlers();
  Communicator comm;
  call_across_failover(comm);
  require(handlers() == before, "no handler has changed");
}

void close_standard_descriptors() {
  const int output = dup(STDOUT_FILENO);
  for (const int fd : {0, 1, 2}) close(fd);
  Communicator comm;
  call_across_failover(comm, output);
  for (const int fd : {0, 1, 2}) require(fcntl(fd, F_GETFD) < 0, "they stay closed");
}

void log_into_pipe(bool has_reader) {
  (void)std::signal(SIGPIPE, SIG_DFL);
  std::array<int, 2> ends{};
  require(pipe2(ends.data(), O_NONBLOCK) == 0, "there is a pipe");
  while (has_reader && write(ends[1], "full", 4) > 0) {
  }
  if (!has_reader) close(ends[0]);
  fcntl(ends[1], F_SETFL, 0);
  dup2(ends[1], STDERR_FILENO);
  Communicator comm;
  call_across_failover(comm);
}

// The half-width wire makes the library convert in this process, and the value is subnormal in both types.
void flush_to_zero() {
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
  Communicator comm;
  std::vector<uint32_t> bits(kCount, (comm.rank() + 1) << 16);
  comm.allreduce(bits.data(), bits.data(), kCount, ALLSUM_FLOAT32,
                 allsum_op_on_wire(ALLSUM_SUM, ALLSUM_ON_BF16));
  require(bits == std::vector<uint32_t>(kCount, 3 << 16), "subnormals are kept");
  const volatile float tiny = 1e-38F;
  require(tiny / 1024 == 0, "the application's mode is as it was");
}

void forbid_socket_options() {
  std::array<sock_filter, 4> rules = {{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_setsockopt, 0, 1),
                                       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOPROTOOPT),
                                       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{rules.size(), rules.data()};
  require(
      prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0,
      "a filter can be set");
  Communicator comm;
  call_across_failover(comm);
}

// Creation meets the limit at each of its steps in turn.
void run_out_of_descriptors() {
  Options alone;
  alone.rank = 0;
  alone.world_size = 1;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const int lowest_free = dup(STDOUT_FILENO);
  close(lowest_free);
  int failures = 0;
  for (limit.rlim_cur = lowest_free;; ++limit.rlim_cur, ++failures) {
    setrlimit(RLIMIT_NOFILE, &limit);
    allsum_comm* comm = nullptr;
    const allsum_status status = allsum_comm_create(&alone, &comm);
    allsum_comm_destroy(comm);
    if (status == ALLSUM_OK) break;
    const std::string error = allsum_last_error();
    require(status == ALLSUM_SYSTEM_ERROR && error.find("Too many open files") != std::string::npos &&
                error.find("ulimit -n") != std::string::npos,
            "the error names the cause: " + error);
  }
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  require(failures > 3, "the limit was met");
}

std::atomic<unsigned> lookup_seconds = 0;

// As when the first name server is down.
void resolve_slowly() {
  lookup_seconds = 3;
  join_and_call();
}

void die(bool after_calling) {
  Communicator comm;
  if (after_calling) call(comm);
  (void)raise(SIGKILL);
}

}  // namespace
}  // namespace allsum::test

// Takes the place of the C library's.
extern "C" __attribute__((visibility("default"))) int getaddrinfo(const char* name, const char* service,
                                                                  const addrinfo* req, addrinfo** pai) {
  if ((req->ai_flags & AI_NUMERICHOST) == 0) sleep(allsum::test::lookup_seconds);
  return reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"))(name, service, req, pai);
}

int main(int argc, char** argv) try {
  using namespace allsum::test;
  const std::map<std::string, std::function<void()>> scenarios = {
      {"fork", fork_children},
      {"use-in-forked-child", use_in_forked_child},
      {"fork-beside-blocked-callback", fork_beside_blocked_callback},
      {"fork-in-callback", fork_in_callback},
      {"die-leaving-a-child", die_leaving_a_child},
      {"die-before-calling", [] { die(false); }},
      {"die-after-calling", [] { die(true); }},
      {"exit-after-calling", exit_after_calling},
      {"exit-while-calling", exit_while_calling},
      {"destroy-after-main", destroy_after_main},
      {"take-signals", take_signals},
      {"keep-default-signals", keep_default_signals},
      {"close-standard-descriptors", close_standard_descriptors},
      {"fill-stderr", [] { log_into_pipe(true); }},
      {"break-stderr", [] { log_into_pipe(false); }},
      {"resolve-slowly", resolve_slowly},
      {"flush-to-zero", flush_to_zero},
      {"forbid-socket-options", forbid_socket_options},
      {"run-out-of-descriptors", run_out_of_descriptors}};
  scenarios.at(argc == 2 ? argv[1] : "")();
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
