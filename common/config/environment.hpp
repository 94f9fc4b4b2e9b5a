#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace allsum::config {

// A variable's value without the space around it. An empty one counts as unset.
std::optional<std::string> variable(const char* name);

// The pool's secret from ALLSUM_TOKEN or ALLSUM_TOKEN_FILE; empty if there is none.
std::string token_from_environment();

// A file's token, without the line end or byte-order mark that an editor may have added.
std::string read_token_file(std::string_view name, const std::string& path);

}  // namespace allsum::config
