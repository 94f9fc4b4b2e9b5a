// What `allsum run` tells NCCL.
#include "tests/cli/command_line.hpp"
#include "tests/nccl/ranks.hpp"

namespace allsum::test {
namespace {

// The program's NCCL variables, for a user with these and with `file` as NCCL's own.
std::string variables_under_run(Environment users, const std::string& file = "") {
  const TemporaryFolder home;
  home.write(".nccl.conf", file);
  users.insert({{"HOME", home.path}, {"ALLSUM_SERVERS", "127.0.0.1:1"}});
  const std::string script =
      "echo ${NCCL_NET_PLUGIN:--} ${NCCL_NET:--} ${NCCL_COLLNET_ENABLE:--} ${NCCL_TUNER_PLUGIN:--} "
      "${NCCL_DEBUG:--}";
  return succeeds(allsum_with("run -- sh -c", {script}), users);
}

TEST_CASE("run sets NCCL's variables, and never over the user's own") {
  CHECK(variables_under_run({}) == "allsum allsum 1 libnccl-net-allsum.so WARN\n");
  CHECK(variables_under_run({{"NCCL_COLLNET_ENABLE", "0"}, {"NCCL_NET", "AllSum"}, {"NCCL_DEBUG", "INFO"}}) ==
        "allsum AllSum 0 libnccl-net-allsum.so INFO\n");
  CHECK(variables_under_run({{"NCCL_NET_PLUGIN", "/x/libnccl-net-allsum.so,other"}},
                            "#NCCL_NET=IB\r\nNCCL_DEBUG_SUBSYS=NET\r\nNCCL_TUNER_PLUGIN=mine") ==
        "/x/libnccl-net-allsum.so,other allsum 1 - WARN\n");
  CHECK(succeeds(allsum_with("run -- printenv NCCL_NET_PLUGIN_REF_COUNT")) == "1\n");
  CHECK(variables_under_run({{"NCCL_NET", "IB"}}) == "- IB - - -\n");
  CHECK(variables_under_run({}, "NCCL_NET_PLUGIN=ofi\n") == "- - - - -\n");

  const Words show_path = allsum_with("run -- printenv LD_LIBRARY_PATH");
  const std::string folder = std::filesystem::canonical(built("lib"));
  CHECK(succeeds(show_path, {{"LD_LIBRARY_PATH", ""}}) == folder + "\n");
  CHECK(succeeds(show_path, {{"LD_LIBRARY_PATH", "/mine"}}) == "/mine:" + folder + "\n");
}

TEST_CASE("run preloads the split library after the user's own, unless it is switched off") {
  const Words show = allsum_with("run -- sh -c", {"echo $LD_PRELOAD"});
  const std::string ours = std::filesystem::canonical(built("lib/libnccl-split-allsum.so"));
  CHECK(succeeds(show) == ours + "\n");
  CHECK(succeeds(allsum_with("run -- sh -c", {"LD_PRELOAD=libm.so.6 $0 run -- printenv LD_PRELOAD",
                                              built("bin/allsum")})) == "libm.so.6:" + ours + "\n");
  CHECK(succeeds(show, {{"ALLSUM_NCCL_SPLIT", "off"}}) == "\n");
}

TEST_CASE("run says at the end if the job sent its pool nothing") {
  const std::string line = "sent nothing to the reducers";
  const auto log_of = [](const std::string& ranks, Environment environment) {
    const TemporaryFolder folder;
    environment.insert({{"DRIVER_FOLDER", folder.path}, {"NCCL_SOCKET_IFNAME", "=lo"}});
    Process job(allsum_with("run -n " + ranks + " --", {built("bin/nccl-driver"), "either-way"}),
                environment);
    REQUIRE(job.wait() == 0);
    return job.err();
  };
  CHECK_THAT(log_of("3", {}), !Has(line));
  CHECK_THAT(log_of("3", {{"NCCL_ALGO", "Ring"}}), Has(line));
  CHECK_THAT(log_of("2", {}), Has(line));
}

TEST_CASE("under run, a program finds the plugin and the pool with no setting of its own") {
  const TemporaryFolder folder;
  CHECK(succeeds(allsum_with("run -n 3 --", {built("bin/nccl-driver"), "either-way"}),
                 {{"DRIVER_FOLDER", folder.path}, {"NCCL_SOCKET_IFNAME", "=lo"}}) ==
        "reducers\nreducers\nreducers\n");
}

}  // namespace
}  // namespace allsum::test
