#include "client/cli/command.hpp"

#include <cstdio>

#include "proto/text.hpp"

namespace allsum::cli {

void say(std::string_view line) {
  std::fputs(proto::cat("allsum: ", proto::printable(line), "\n").c_str(), stderr);
}

}  // namespace allsum::cli
