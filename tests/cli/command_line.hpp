#pragma once

#include <algorithm>
#include <sstream>
#include <string>
#include <vector>

#include "tests/support/catch.hpp"
#include "tests/support/process.hpp"

namespace allsum::test {

using Words = std::vector<std::string>;

inline Words split(const std::string& text) {
  Words words;
  std::istringstream stream(text);
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

// bin/allsum with `flags`, which are split at spaces, and then `rest` as they are.
inline Words allsum_with(const std::string& flags, const Words& rest = {}) {
  Words command = split(flags);
  command.insert(command.begin(), built("bin/allsum"));
  command.insert(command.end(), rest.begin(), rest.end());
  return command;
}

// Gives its standard output.
inline std::string succeeds(const Words& command, const Environment& environment = {}) {
  Process process(command, environment);
  const int status = process.wait();
  INFO(process.out() << process.err());
  REQUIRE(status == 0);
  return process.out();
}

inline void fails_naming(const std::string& cause, const std::string& flags,
                         const Environment& environment = {}, int expected_status = 2) {
  Process process(allsum_with(flags), environment);
  const int status = process.wait();
  const std::string error = process.err();
  INFO(flags << ": " << error);
  CHECK(status == expected_status);
  CHECK_THAT(error, Has(cause));
  CHECK(std::ranges::count(error, '\n') == 1);
}

}  // namespace allsum::test
