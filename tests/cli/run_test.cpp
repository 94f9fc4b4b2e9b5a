#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <set>

#include "tests/cli/command_line.hpp"
#include "tests/support/reducer.hpp"

namespace allsum::test {
namespace {

Words run_script(const std::string& flags, const std::string& script) {
  return allsum_with("run " + flags + " -- sh -c", {script});
}

void wait_for_lines(const Process& process, long count) {
  wait_until("the ranks' lines", [&] { return std::ranges::count(process.out(), '\n') >= count; });
}

// A variable that every process of one job inherits, by which they can be found.
class MarkedProcesses {
 public:
  Environment mark() const { return {{"ALLSUM_TEST_FAMILY", name_}}; }

  Words command_lines() const {
    Words found;
    for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
      if (std::atoi(entry.path().filename().c_str()) == 0) continue;
      if (read_file(entry.path() / "environ").find(name_) == std::string::npos) continue;
      found.push_back(read_file(entry.path() / "cmdline"));
    }
    return found;
  }

 private:
  std::string name_ = "family-" + std::to_string(getpid()) + ".";
};

// Leaves a grandchild in a session of its own that ignores SIGTERM.
const std::string kLeaveDaemon = "(trap '' TERM; setsid sleep 300 &); ";

TEST_CASE("run raises the soft limit on open files to the hard one") {
  Words command = {"/bin/sh", "-c", "ulimit -n 900 && ulimit -Sn 200 && exec \"$@\"", "sh"};
  std::ranges::copy(run_script("-n 1", "ulimit -Sn"), std::back_inserter(command));
  CHECK(succeeds(command) == "900\n");
}

TEST_CASE("run gives a GPU its most hardware queues, unless the user has chosen") {
  const Words command = run_script(GENERATE("", "-n 1"), "echo $CUDA_DEVICE_MAX_CONNECTIONS");
  CHECK(succeeds(command, {{"CUDA_DEVICE_MAX_CONNECTIONS", ""}}) == "32\n");
  CHECK(succeeds(command, {{"CUDA_DEVICE_MAX_CONNECTIONS", "1"}}) == "1\n");
}

TEST_CASE("run gives each rank its place, and each launch its own job and token") {
  const Words command = run_script("-n 3 --reducers 2",
                                   "echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $MASTER_PORT "
                                   "$ALLSUM_SERVERS $ALLSUM_JOB $ALLSUM_TOKEN ${ALLSUM_TOKEN_FILE-unset}");
  const Environment users = {{"ALLSUM_TOKEN_FILE", "/nonexistent"}, {"ALLSUM_JOB", "mine"}};
  const Words words = split(succeeds(command, users));
  REQUIRE(words.size() == 27);
  CHECK(std::set{words[0], words[9], words[18]} == std::set<std::string>{"0", "1", "2"});
  CHECK(words[1] == words[0]);
  CHECK(words[2] == "3");
  CHECK(words[3] == "127.0.0.1");
  CHECK(std::stoi(words[4]) > 0);
  CHECK(std::ranges::count(words[5], ',') == 1);
  CHECK(words[8] == "unset");
  CHECK(std::equal(&words[2], &words[9], &words[20]));

  const Words again = split(succeeds(command, users));
  CHECK(again.at(6) != words[6]);
  CHECK(again.at(7) != words[7]);
}

TEST_CASE("run without -n runs once with no rank, and leaves a named pool as it is") {
  const Words command = run_script("", "echo ${RANK-none} ${ALLSUM_JOB-none} $ALLSUM_SERVERS");
  const Words own = split(succeeds(command));
  REQUIRE(own.size() == 3);
  CHECK(own[0] == "none");
  CHECK_THAT(own[2], Has("127.0.0.1:"));

  const Reducer reducer;
  CHECK(split(succeeds(command, {{"ALLSUM_SERVERS", reducer.address()}})) ==
        Words{"none", "none", reducer.address()});
}

TEST_CASE("run gives a task of srun or mpirun the variables that PyTorch reads") {
  const auto place = [](const std::string& variables, const std::string& flags = "") {
    Words command = split("env " + variables);
    const std::string script = "echo $RANK/$WORLD_SIZE/$LOCAL_RANK/$LOCAL_WORLD_SIZE";
    std::ranges::copy(run_script("--reducers 0 " + flags, script), std::back_inserter(command));
    return split(succeeds(command)).at(0);
  };
  const std::string step = "SLURM_STEP_NUM_TASKS=37 SLURM_STEP_TASKS_PER_NODE=8(x4),3,1(x2) ";
  const std::string task = step + "SLURM_PROCID=34 SLURM_NODEID=4 SLURM_LOCALID=2 ";
  CHECK(place(task) == "34/37/2/3");
  CHECK(place(step + "SLURM_PROCID=31 SLURM_NODEID=3 SLURM_LOCALID=7") == "31/37/7/8");
  CHECK(place(step + "SLURM_PROCID=36 SLURM_NODEID=6 SLURM_LOCALID=0") == "36/37/0/1");
  CHECK(place(task + "WORLD_SIZE=37 LOCAL_RANK=0") == "34/37/0/3");
  CHECK(place(task + "WORLD_SIZE=74") == "/74//");
  CHECK(place(task + "RANK=1 WORLD_SIZE=37") == "1/37//");
  CHECK(place(task, "-n 1") == "0/1/0/1");
  CHECK(place(task + "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=1 "
                     "OMPI_COMM_WORLD_LOCAL_SIZE=2") == "5/6/1/2");

  const std::string first = "SLURM_PROCID=0 SLURM_LOCALID=0 ";
  CHECK(place(first + "SLURM_NTASKS=8 MASTER_ADDR=localhost") == "///");  // a batch script
  const std::string alone = first + "SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1 ";
  CHECK(place(alone) == "///");
  CHECK(place(alone + "MASTER_ADDR=localhost") == "0/1/0/1");
}

TEST_CASE("run --reducers 0 starts no pool, and does not miss one") {
  Process run(run_script("--reducers 0", "echo ${ALLSUM_SERVERS-none}"),
              {{"RANK", "1"}, {"WORLD_SIZE", "2"}});
  CHECK(run.wait() == 0);
  CHECK(run.out() == "none\n");
  CHECK(run.err().empty());
  fails_naming("--colocate", "run --colocate --reducers 0 -- true");
}

TEST_CASE("run hands the program its arguments untouched, and only rank 0 the input") {
  CHECK(succeeds(allsum_with("run -- printf [%s]", {"-n", "", "a b", "--", "--help"})) ==
        "[-n][][a b][--][--help]");
  CHECK(succeeds(allsum_with("run printf [%s] -n -- x")) == "[-n][--][x]");
  const std::string piped = "echo in | \"$0\" run -n 3 -- sh -c 'sed s/^/$RANK/'";
  CHECK(succeeds({"sh", "-c", piped, built("bin/allsum")}) == "0in\n");
}

TEST_CASE("run passes on a signal and waits for the ranks to act on it") {
  const int number = GENERATE(SIGTERM, SIGUSR1);
  Process run(run_script("-n 2", "trap 'echo saved; exit 0' TERM USR1; echo ready; sleep 300 & wait"));
  wait_for_lines(run, 2);
  run.signal(number);
  CHECK(run.wait() == 0);
  CHECK(run.out() == "ready\nready\nsaved\nsaved\n");
}

TEST_CASE("a failed rank's status is run's, and the other ranks are ended even if they resist") {
  const auto [ending, status] = GENERATE(table<std::string, int>({{"exit 7", 7}, {"kill -9 $$", 137}}));
  const MarkedProcesses processes;
  const std::string script = "trap '' TERM; " + kLeaveDaemon + "[ $RANK != 1 ] || " + ending + "; sleep 300";
  Process run(run_script("-n 3 --grace 100ms", script), processes.mark());
  CHECK(run.wait() == status);
  CHECK_THAT(run.err(), Has("rank 1 "));
  CHECK(processes.command_lines().empty());
}

TEST_CASE("run leaves the survivors that go on, and gives the status with which they end") {
  const auto [how, status] =
      GENERATE(table<std::string, int>({{"shrink", 0}, {"shrink", 7}, {"create", 0}, {"abort", 0}}));
  CAPTURE(how);
  Process run(allsum_with("run -n 3 --grace 2m --", {built("bin/survivor"), how, std::to_string(status)}));
  CHECK(run.wait() == status);
  CHECK(run.out() == "went on\nwent on\n");
  CHECK_THAT(run.err(), Has("rank 2 was killed by signal 9"));
}

TEST_CASE("run gives the status of a rank that fails with an error, even if the others outlive it") {
  Process run(run_script("-n 3 --grace 2m", "\"" + built("bin/survivor") + "\" shrink 0 || exit 5"));
  CHECK(run.wait() == 5);
  CHECK(run.out() == "went on\nwent on\n");
}

TEST_CASE("run leaves a survivor that goes on alone and says so") {
  Process run(allsum_with("run -n 3 --grace 1ms --", {built("bin/survivor"), "alone", "0"}));
  CHECK(run.wait() == 0);
  CHECK(run.out() == "went on\nwent on\n");
}

TEST_CASE("run ends a job whose survivors fail or do nothing, with the status of the first failure") {
  const auto [how, grace] = GENERATE(table<std::string, std::string>({{"fail", "10m"}, {"idle", "100ms"}}));
  const MarkedProcesses processes;
  Process run(allsum_with("run -n 3 --grace " + grace + " --", {built("bin/survivor"), how, "0"}),
              processes.mark());
  CHECK(run.wait() == 137);
  CHECK_THAT(run.err(), Has(how == "fail" ? "lost rank 2" : "--keep-going"));
  CHECK(processes.command_lines().empty());
}

TEST_CASE("a job that regroups needs no grace, after a death or to act on SIGTERM") {
  const bool is_on_vertex = GENERATE(false, true);
  const Reducer reducer;
  const Environment vertex = {
      {"ALLSUM_SERVERS", reducer.address()},
      {"CLUSTER_SPEC",
       R"({"cluster": {"workerpool0": ["localhost:2222"]}, "task": {"type": "workerpool0", "index": 0}})"}};
  Words command = run_script("-n 4 --grace 1ms", "echo rank$RANK $$; exec \"$0\" $((1 << RANK)) 100");
  command.push_back(built("bin/elastic-worker"));
  Process run(command, is_on_vertex ? vertex : Environment());
  const auto signal_rank = [&](const std::string& label, int number) {
    const std::string out = run.out();
    kill(std::stoi(out.substr(out.find(label) + label.size())), number);
  };
  run.wait_for_output(" ids=15 ");
  signal_rank("rank3", SIGTERM);
  run.wait_for_output(" ids=7 ");
  signal_rank("rank0", SIGKILL);
  run.wait_for_output(" ids=6 ");
  run.signal(SIGTERM);
  CHECK(run.wait() == 0);
}

TEST_CASE("run --keep-going leaves the other ranks of any program") {
  Process run(run_script("-n 2 --keep-going --grace 1ms",
                         "[ $RANK = 0 ] || exit 7; until grep -q status /dev/stderr; do sleep 0.01; done; "
                         "sleep 0.1; echo done"));
  CHECK(run.wait() == 7);
  CHECK(run.out() == "done\n");
}

TEST_CASE("run leaves no process behind after a success") {
  const MarkedProcesses processes;
  succeeds(run_script("-n 2 --grace 100ms", kLeaveDaemon), processes.mark());
  CHECK(processes.command_lines().empty());
}

TEST_CASE("run leaves no process behind when it is killed") {
  const std::string victim = GENERATE("command", "its process group", "supervisor");
  CAPTURE(victim);
  const MarkedProcesses processes;
  Words command = run_script("-n 2", kLeaveDaemon + "echo $PPID $ALLSUM_TOKEN; sleep 300");
  command.insert(command.begin(), "setsid");
  Process run(command, processes.mark());
  wait_for_lines(run, 2);
  const Words said = split(run.out());
  // The command, the supervisor, two reducers, two ranks and their two daemons.
  wait_until("all of the job's processes", [&] { return processes.command_lines().size() >= 8; });
  for (const std::string& line : processes.command_lines()) CHECK_THAT(line, !Has(said.at(1)));

  kill(victim == "command" ? run.pid() : victim == "supervisor" ? std::stoi(said[0]) : -run.pid(), SIGKILL);
  CHECK(run.wait() == 137);
  wait_until("the job's processes to end", [&] { return processes.command_lines().empty(); });
}

TEST_CASE("the example's loss falls and its weights stay equal, with only the gain on standard error") {
  Process run(allsum_with("run -n 4 --", {built("bin/train")}));
  CHECK(run.wait() == 0);
  CHECK_THAT(run.err(), Catch::Matchers::Matches("allsum: calls reached .*\n"));
  const std::string out = run.out();
  REQUIRE_THAT(out, Has("weights are equal on all 4 ranks"));
  CHECK(std::stod(out.substr(out.rfind("loss") + 4)) < std::stod(out.substr(out.find("loss") + 4)) / 3);
}

TEST_CASE("a rank that dies in a job is reported without the reducers' log") {
  // Far more rows than a pipe holds, so rank 0 dies of SIGPIPE in the middle of the job.
  Process run({"sh", "-c", "\"$0\" bench -b 4 -e 400000 -i 8 -n 1 | head -n 1", built("bin/allsum")});
  run.wait();
  CHECK_THAT(run.out(), Has("workers: 4"));
  CHECK_THAT(run.err(), !Has("allsum-server"));
}

TEST_CASE("run warns when another launcher's ranks would each get a job of their own") {
  for (const std::string rank : {"0", "1"}) {
    Process run(allsum_with("run -n 2 -- true"), {{"SLURM_PROCID", rank}, {"SLURM_NTASKS", "2"}});
    CHECK(run.wait() == 0);
    CHECK((run.err().find("a separate job") != std::string::npos) == (rank == "1"));
  }
  succeeds(allsum_with("run -n 2 -- true"), {{"RANK", "stray"}});
}

TEST_CASE("run names a mistake in one line") {
  fails_naming("no program", "run -n 2");
  fails_naming("-n/--ranks", "run -n 0 -- true");
  fails_naming("--grace", "run --grace soon -- true");
  fails_naming("--frobnicate", "run --frobnicate -- true");
  fails_naming("unknown argument \"--port\"", "status --port 3");
  fails_naming("\"no-such-program\"", "run -n 4 -- no-such-program", {}, 127);
  fails_naming("ALLSUM_SERVERS", "run -n 4 -- true", {{"ALLSUM_SERVERS", "127.0.0.1:port"}});
  fails_naming("ALLSUM_TIMEOUT", "run -n 4 -- true", {{"ALLSUM_TIMEOUT", "never"}});
  fails_naming("frobnicate", "frobnicate");
}

}  // namespace
}  // namespace allsum::test
