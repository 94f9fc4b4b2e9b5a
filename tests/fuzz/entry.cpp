#include "tests/fuzz/fuzz.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  allsum::fuzz::run(allsum::fuzz::Input(std::as_bytes(std::span(data, size))));
  return 0;
}
