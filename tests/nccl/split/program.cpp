// A program that splits a communicator and knows nothing of allsum. It is a library, so that Python can load
// it and its NCCL as it loads PyTorch's, hidden from other libraries.
#include <cstdio>
#include <iterator>
#include <numeric>
#include <sstream>

#include "common/config/values.hpp"
#include "tests/nccl/split/fake_comms.hpp"

namespace allsum::driver {
namespace {

void await(ncclComm* comm) {
  int state = 0;
  wait_for("the split", [&] { return ncclCommGetAsyncError(comm, &state) != 0 || state != ncclInProgress; });
  expect(state == 0, "the split to succeed");
}

// Its route, and its ranks as ranks of the world.
std::string try_out(ncclComm* comm) {
  if (comm == nullptr) return "none";
  if (comm->chain) {
    std::vector<float> values = make_values(comm->heads->rank(), 100'000);
    comm->chain->allreduce(std::as_writable_bytes(std::span(values)));
    expect_sums(values, comm->nodes);
  }
  std::string line = comm->has_collnet ? "reducers" : "ring";
  for (const size_t rank : comm->world_ranks) line += cat(" ", rank);
  return line;
}

void split_and_print(const std::string& ways, const std::vector<int>& colours) {
  const auto is = [&](const char* way) { return config::has_word(ways, way); };
  FileBootstrap bootstrap;
  std::vector<size_t> everyone(bootstrap.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  const auto config = std::make_unique<ncclConfig>(ncclConfig{.is_blocking = !is("non-blocking")});
  auto* world = new ncclComm("world", everyone, nullptr, *config);
  ncclComm* child = nullptr;
  if (is("simulated")) expect(ncclGroupStart() == 0 && ncclGroupSimulateEnd(nullptr) == 0, "an estimate");
  if (is("grouped")) ncclGroupStart();
  if (!is("late")) {
    const int key = -static_cast<int>(bootstrap.rank());
    expect(ncclCommSplit(world, colours.at(bootstrap.rank()), key, &child,
                         is("inheriting") ? nullptr : config.get()) == 0,
           "the split to start");
  }
  if (is("grouped")) expect(ncclGroupEnd() == 0, "the group to end");
  *config = {};  // NCCL has made its copy
  if (is("aborted")) {
    bootstrap.barrier();
    ncclCommAbort(world);
    puts(try_out(child).c_str());
    return;
  }
  await(world);
  expect(child == nullptr || child->config.is_blocking == world->config.is_blocking,
         "the configuration that was given");
  printf("%s, %d made\n", try_out(child).c_str(), ncclComm::made.load());
  bootstrap.barrier();
  if (child != nullptr) ncclCommDestroy(child);
  ncclCommDestroy(world);
  expect(ncclComm::alive == 0, "no communicator to be left");
}

}  // namespace
}  // namespace allsum::driver

// `colours` has one for each rank. The keys reverse the ranks' order.
extern "C" [[gnu::visibility("default")]] int run_split(const char* ways, const char* colours) {
  try {
    std::istringstream numbers(colours);
    allsum::driver::split_and_print(ways, {std::istream_iterator<int>(numbers), {}});
    return 0;
  } catch (const std::exception& error) {
    fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
