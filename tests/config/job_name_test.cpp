// Two launches get two names, and the ranks of one launch get one.
#include "common/config/launcher.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/process.hpp"
#include "tests/support/temporary_folder.hpp"

using namespace allsum::config;
using namespace allsum::test;

namespace {

constexpr const char* kBootId = "proc/sys/kernel/random/boot_id";
constexpr const char* kNamespace = "var/run/secrets/kubernetes.io/serviceaccount/namespace";

// The left one wins.
Environment operator+(Environment one, const Environment& other) {
  one.insert(other.begin(), other.end());
  return one;
}

Environment only(const std::string& name, const std::string& value) { return {{name, value}}; }

Environment master(const std::string& host, const std::string& port = "29500") {
  return {{"MASTER_ADDR", host}, {"MASTER_PORT", port}};
}

Environment torchrun(const std::string& id, const std::string& nodes) {
  return {{"TORCHELASTIC_RUN_ID", id}, {"GROUP_WORLD_SIZE", nodes}};
}

Environment srun(const std::string& job, const std::string& step, const std::string& tasks) {
  return {{"SLURM_JOB_ID", job},
          {"SLURM_STEP_ID", step},
          {"SLURM_STEP_NUM_TASKS", tasks},
          {"SLURM_CLUSTER_NAME", "east"}};
}

Environment mpirun(const std::string& local_size) {
  return {{"OMPI_COMM_WORLD_RANK", "0"},
          {"OMPI_COMM_WORLD_SIZE", "4"},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", local_size},
          {"PMIX_NAMESPACE", "prterun-box-7@1"}};
}

// On a host that has only this file.
std::string name(const Environment& variables, const std::string& file = kBootId,
                 const std::string& content = "") {
  const TemporaryFolder root;
  root.write(file, content);
  const ScopedEnvironment scope(variables);
  return job_from_environment(root.path).value_or("no job");
}

bool depends_on(const char* file, const Environment& variables) {
  return name(variables, file, "one\n") != name(variables, file, "two\n");
}

}  // namespace

TEST_CASE("a job is named by its launcher unless the user names it") {
  CHECK(name(only("TORCHELASTIC_RUN_ID", "none")) == "no job");
  CHECK(name(master("a", "1")) == "master-a:1");
  CHECK(name(master("a", "1") + torchrun("none", "2")) == "master-a:1");
  CHECK(name({{"TORCHELASTIC_RUN_ID", "7"}, {"SLURM_JOB_ID", "8"}}) == "torchrun-7");
  CHECK(name({{"SLURM_JOB_ID", "8"}, {"SLURM_STEP_ID", "2"}, {"ALLSUM_JOB", " "}}) == "slurm-8.2");
  CHECK(name(only("ALLSUM_JOB", "mine") + master("localhost") + srun("8", "0", "2")) == "mine");
  CHECK(name(master("localhost")).starts_with("master-localhost:29500@"));
}

TEST_CASE("loopback is known by its text") {
  for (const char* host : {"localhost", "LocalHost.", "localhost.localdomain", "localhost6", "ip6-localhost",
                           "a.localhost", "127.0.0.1", "127.3.2.1", "127.1", "2130706433", "0.0.0.0", "0",
                           "::1", "[::1]", "::1%lo", "0:0:0:0:0:0:0:1", "::", "::ffff:127.0.0.1"}) {
    CAPTURE(host);
    CHECK(depends_on(kBootId, master(host)));
  }
  for (const char* host :
       {"node-0", "localhost-2", "127.example.com", "10.0.0.127", "128.0.0.1", "fd00::1"}) {
    CAPTURE(host);
    CHECK_FALSE(depends_on(kBootId, master(host)));
  }
}

TEST_CASE("a launch on one node is named after its host, and one on several is not") {
  CHECK(depends_on(kBootId, torchrun("7", "1") + master("clone")));
  CHECK(depends_on(kBootId, torchrun("none", "1") + master("clone")));
  CHECK(depends_on(kBootId, torchrun("7", "2") + master("localhost")));
  CHECK(depends_on(kBootId, only("WORLD_SIZE", "2") + only("LOCAL_WORLD_SIZE", "2") + master("clone")));
  CHECK(depends_on(kBootId, mpirun("4")));
  // A script on each node starts a job of its own.
  CHECK(depends_on(kBootId, only("WORLD_SIZE", "4") + master("localhost") + mpirun("1")));
  CHECK(depends_on(kBootId, only("WORLD_SIZE", "4") + master("localhost") + srun("8", "0", "4")));
  CHECK_FALSE(depends_on(kBootId, torchrun("7", "2") + master("node-0")));
  // These launchers have no use for a master, so one that is left in the environment says nothing.
  CHECK_FALSE(depends_on(kBootId, mpirun("2") + master("localhost")));
  CHECK_FALSE(depends_on(kBootId, srun("8", "0", "4") + master("localhost")));
}

TEST_CASE("launches that share an id or a master differ") {
  const Environment fixed_id = torchrun("7", "2");
  CHECK(name(fixed_id + master("a")) != name(fixed_id + master("b")));
  CHECK(name(fixed_id + master("a", "1")) != name(fixed_id + master("a", "2")));

  const Environment by_hand = only("WORLD_SIZE", "4") + master("a");
  CHECK(name(by_hand + srun("8", "0", "2")) != name(by_hand + srun("9", "0", "2")));
  CHECK(name(by_hand + srun("8", "0", "4")) != name(by_hand + srun("8", "1", "4")));
  CHECK(name(master("a") + srun("8", "0", "4")) != name(master("a") + srun("8", "1", "4")));
  CHECK(name(master("a", "1") + srun("8", "0", "4")) != name(master("a", "2") + srun("8", "0", "4")));
  CHECK(name(mpirun("2") + srun("8", "0", "2")) != name(mpirun("2") + srun("9", "0", "2")));

  for (const Environment& launch : {fixed_id + master("a"), by_hand, mpirun("2"), Environment()}) {
    CHECK(name(launch + srun("8", "0", "2")) !=
          name(only("SLURM_CLUSTER_NAME", "west") + launch + srun("8", "0", "2")));
  }
  CHECK(name(only("SLURM_SUBMIT_HOST", "a") + srun("8", "0", "2")) !=
        name(only("SLURM_SUBMIT_HOST", "b") + srun("8", "0", "2")));
}

TEST_CASE("the nodes of one launch agree, though separate sruns started them") {
  for (const char* id : {"none", "7"}) {
    const Environment launch = torchrun(id, "2") + master("a") + only("WORLD_SIZE", "2");
    CHECK(name(launch + srun("8", "0", "1")) == name(launch + srun("8", "1", "1")));
    CHECK(name(launch + srun("8", "0", "1")) == name(launch + srun("9", "0", "1")));
  }
  const Environment by_hand = only("WORLD_SIZE", "4") + master("a");
  CHECK(name(by_hand + srun("8", "0", "1")) == name(by_hand + srun("8", "1", "3")));
  CHECK(name(master("a") + srun("8", "0", "1")) == name(master("a") + srun("8", "1", "1")));
}

TEST_CASE("a master's short name is relative to the Kubernetes namespace") {
  const Environment launch = GENERATE(Environment(), torchrun("none", "2"), torchrun("7", "2"));
  CHECK(depends_on(kNamespace, launch + master("train-0.train")));
  CHECK_FALSE(depends_on(kNamespace, launch + master("train-0.train.one.svc")));
  CHECK_FALSE(depends_on(kNamespace, launch + master("10.0.0.1")));
  const std::string resolver = "search one.svc.cluster.local svc.cluster.local\nnameserver 10.96.0.10\n";
  CHECK(name(launch + master("train"), "etc/resolv.conf", resolver) ==
        name(launch + master("train"), kNamespace, "one"));
}

TEST_CASE("a long id is cut, and still counts in full") {
  const std::string id(300, 'x');
  CHECK(name(torchrun(id, "1") + master(id)).size() <= 200);
  CHECK(name(torchrun(id + "1", "2")) != name(torchrun(id + "2", "2")));
}
