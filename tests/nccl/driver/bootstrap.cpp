#include "tests/nccl/driver/bootstrap.hpp"

#include <cstdio>
#include <fstream>

#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/launcher.hpp"
#include "common/config/values.hpp"

namespace allsum::driver {

void idle() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

void wait_for(const char* what, const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (!condition()) {
    expect(std::chrono::steady_clock::now() < deadline, what);
    idle();
  }
}

FileBootstrap::FileBootstrap() : folder_(config::variable("DRIVER_FOLDER").value_or(".")) {
  if (const auto placement = config::placement_from_environment()) {
    rank_ = static_cast<size_t>(placement->rank);
    size_ = static_cast<size_t>(placement->world_size);
  }
}

FileBootstrap::FileBootstrap(const std::string& name, size_t rank, size_t size) : FileBootstrap() {
  name_ = name + "-";
  rank_ = rank;
  size_ = size;
}

std::vector<Handle> FileBootstrap::all_gather(const Handle& mine, const std::atomic<bool>* is_aborted) {
  ++round_;
  const auto name = [&](size_t rank) { return cat(name_, round_, "-", rank); };
  const auto draft = folder_ / (name(rank_) + ".draft");
  std::ofstream(draft).write(reinterpret_cast<const char*>(mine.data()), sizeof mine);
  std::filesystem::rename(draft, folder_ / name(rank_));
  std::vector<Handle> all(size_);
  for (size_t rank = 0; rank < size_; ++rank) {
    wait_for("the other ranks", [&] {
      expect(is_aborted == nullptr || !*is_aborted, "no abort");
      return has_file(name(rank));
    });
    std::ifstream(folder_ / name(rank)).read(reinterpret_cast<char*>(all[rank].data()), sizeof mine);
  }
  return all;
}

void FileBootstrap::wait_for_file(const std::string& name) const {
  wait_for("the other ranks", [&] { return std::filesystem::exists(folder_ / name); });
}

}  // namespace allsum::driver

// One rank of a run, with no GPU and no NCCL. An error from the plugin gives status 10 + its code.
int main(int argc, char** argv) {
  using namespace allsum::driver;
  setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    expect(argc > 1 && scenarios.contains(argv[1]), "a scenario's name as the first argument");
    Arguments arguments;
    for (int i = 2; i < argc; ++i) arguments.push_back(allsum::config::parse_bytes("an argument", argv[i]));
    FileBootstrap world;
    scenarios.at(argv[1])(world, arguments);
    return 0;
  } catch (const PluginError& error) {
    fprintf(stderr, "%s\n", error.what());
    return 10 + static_cast<int>(error.result);
  } catch (const std::exception& error) {
    fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
