#include "client/cli/command.hpp"

#include <allsum/allsum.hpp>
#include <cstdio>

#include "client/cli/launch/children.hpp"

namespace allsum::cli {

void say(std::string_view line) { std::fputs(cat("allsum: ", printable(line), "\n").c_str(), stderr); }

int exit_status_of(const std::exception& error) {
  if (const auto* cannot = dynamic_cast<const CannotExecute*>(&error)) return cannot->status;
  if (const auto* call = dynamic_cast<const Error*>(&error))
    return call->status() == ALLSUM_INVALID_ARGUMENT ? kBadUsage : 1;
  return dynamic_cast<const std::invalid_argument*>(&error) != nullptr ? kBadUsage : 1;
}

}  // namespace allsum::cli
