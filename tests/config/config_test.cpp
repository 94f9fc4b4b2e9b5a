#include "common/config/endpoint.hpp"
#include "common/config/environment.hpp"
#include "common/config/launcher.hpp"
#include "common/config/machine.hpp"
#include "common/config/values.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/process.hpp"
#include "tests/support/temporary_folder.hpp"

using namespace allsum::config;
using namespace allsum::test;
using namespace std::string_literals;

namespace {

std::string pool(const std::string& text) {
  std::string result;
  for (const Endpoint& endpoint : parse_pool("POOL", text)) result += to_string(endpoint) + " ";
  return result;
}

}  // namespace

TEST_CASE("sizes and times are read as people type them") {
  CHECK(parse_bytes("x", "4096") == 4096);
  CHECK(parse_bytes("x", " 64k\r") == 65536);
  CHECK(parse_bytes("x", "1.5 GiB") == 3ULL << 29);
  CHECK(parse_bytes("x", "512MB") == 512ULL << 20);
  for (const char* bad : {"", "M", "-1", "1.5", "12Q", "1MM", "nan", "1e30", "1,5G"}) {
    CHECK_THROWS_WITH(parse_bytes("--memory", bad), Has("--memory"));
  }
  CHECK(parse_duration("x", "0.5").count() == 0.5);
  CHECK(parse_duration("x", "250ms").count() == 0.25);
  CHECK(parse_duration("x", "10 m").count() == 600);
  for (const char* bad : {"0", "-3", "soon", "inf", "5 weeks"})
    CHECK_THROWS_WITH(parse_duration("T", bad), Has("T is"));
  for (const char* bad : {"4x", "", "9", "-1", "2.0"})
    CHECK_THROWS_WITH(parse_integer("N", bad, 0, 8), Has("0 to 8"));
}

TEST_CASE("a pool is the same however it is written") {
  const std::string expected = "10.0.0.1:29600 [::1]:7 b.example:29600 ";
  CHECK(pool("10.0.0.1,[::1]:7,b.example") == expected);
  CHECK(pool(" B.Example:29600 , [0:0::1]:7\r\n10.0.0.1, ") == expected);
  for (const char* bad : {",", "a:", "a:0", "a:65536", "a:x", "::1", "[::1", "[::1]7", "[b]", "1.2.3",
                          "300.1.1.1", ":7", "http://a", "a;b", "a,A:29600"}) {
    CAPTURE(bad);
    CHECK_THROWS_WITH(pool(bad), Has("POOL"));
  }
}

TEST_CASE("the innermost launcher gives the rank") {
  CHECK_FALSE(placement_from_environment());
  const ScopedEnvironment slurm(
      {{"SLURM_PROCID", "1"}, {"SLURM_NTASKS", "9"}, {"SLURM_STEP_NUM_TASKS", "2"}});
  CHECK(placement_from_environment()->world_size == 2);
  const ScopedEnvironment mpi({{"OMPI_COMM_WORLD_RANK", "2"}, {"OMPI_COMM_WORLD_SIZE", "3"}});
  CHECK(placement_from_environment()->rank == 2);
  const ScopedEnvironment rank(Environment{{"RANK", "4"}});
  CHECK_THROWS_WITH(placement_from_environment(), Has("WORLD_SIZE"));
  const ScopedEnvironment size(Environment{{"WORLD_SIZE", "4"}});
  CHECK_THROWS_WITH(placement_from_environment(), Has("RANK is \"4\""));
}

TEST_CASE("torchrun's restart count is used only where all ranks have the same") {
  const ScopedEnvironment counts({{"SLURM_RESTART_COUNT", "2"}, {"TORCHELASTIC_RESTART_COUNT", "3"}});
  const ScopedEnvironment one_node(Environment{{"GROUP_WORLD_SIZE", "1"}});
  CHECK(restarts_from_environment() == "2.3");
  const ScopedEnvironment two_nodes(Environment{{"GROUP_WORLD_SIZE", "2"}});
  CHECK(restarts_from_environment() == "2.0");
}

TEST_CASE("a token file reads the same however it was saved") {
  const TemporaryFolder folder;
  for (const char* content : {"secret", "secret\n", "\xef\xbb\xbfsecret\r\n\r\n"}) {
    CHECK(read_token_file("F", folder.write("token", content)) == "secret");
  }
  // Not text, as from /dev/urandom, and a mark that does not start the file.
  for (const std::string& bytes : {"\x9c\0\xff\n\xc3"s, "s\xe4"s, "\xef\xbb"s, "\xef\xbb\xbfs"s})
    CHECK(read_token_file("F", folder.write("token", " " + bytes + "\n")) == bytes);
  for (const char* blank : {"\n", "\xef\xbb\xbf\r\n"})
    CHECK_THROWS_WITH(read_token_file("F", folder.write("token", blank)), Has("is empty"));
  for (const char* utf16 : {"\xff\xfes", "\xfe\xffs"})
    CHECK_THROWS_WITH(read_token_file("F", folder.write("token", utf16)), Has("UTF-16"));
  CHECK_THROWS_WITH(read_token_file("F", folder.path + "/none"), Has("No such file"));
  const ScopedEnvironment both(
      {{"ALLSUM_TOKEN", "one"}, {"ALLSUM_TOKEN_FILE", folder.write("token", "two")}});
  CHECK_THROWS_WITH(token_from_environment(), Has("different tokens"));
}

TEST_CASE("a container's limits count, from either version of cgroups") {
  const TemporaryFolder root;
  root.write("proc/self/cgroup", "0::/pod/box\n");
  root.write("sys/fs/cgroup/pod/box/memory.max", "max\n");
  root.write("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  CHECK(usable_cpus(root.path) == usable_cpus("/nowhere"));
  root.write("sys/fs/cgroup/pod/memory.max", "1048576\n");
  root.write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  CHECK(usable_memory(root.path) == 1048576);
  CHECK(usable_cpus(root.path) == 1);

  root.write("proc/self/cgroup", "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  CHECK(usable_memory(root.path) == 4096);
  CHECK(usable_cpus(root.path) == 1);
}
