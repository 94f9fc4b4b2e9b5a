// Stands in for libFuzzer with any compiler: runs a target's seeds and a fixed series of random edits of
// them. Given a folder, it writes the seeds there instead.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>

#include "tests/fuzz/fuzz.hpp"

namespace {

using namespace allsum::fuzz;

constexpr size_t kEditsPerSeed = 300;

Bytes edited(Bytes bytes, std::mt19937& random) {
  for (size_t edits = 1 + random() % 3; edits > 0; --edits) {
    std::byte& target = bytes[random() % bytes.size()];
    target = random() % 2 == 0 ? static_cast<std::byte>(random()) : target ^ std::byte{1} << random() % 8;
  }
  if (random() % 8 == 0) bytes.resize(random() % bytes.size());
  return bytes;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<Script> scripts = seeds();
  std::mt19937 random(1);
  for (size_t index = 0; index < scripts.size(); ++index) {
    const Bytes& seed = scripts[index].bytes;
    if (argc > 1) {
      std::ofstream file(std::filesystem::path(argv[1]) / ("seed-" + std::to_string(index)));
      file.write(reinterpret_cast<const char*>(seed.data()), static_cast<std::streamsize>(seed.size()));
      require(file.flush().good(), "the corpus folder can be written");
      continue;
    }
    run(Input(seed));
    for (size_t edit = 0; edit < kEditsPerSeed; ++edit) run(Input(edited(seed, random)));
  }
  std::cout << scripts.size() << " seeds\n";
}
