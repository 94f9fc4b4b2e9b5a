// Writing results. A failure throws, with the cause.
#pragma once

#include <string>
#include <string_view>

namespace allsum::cli {

void print(std::string_view text);
void write_file(std::string_view flag, const std::string& path, std::string_view text);
// Shows a bad path before a long run. What the file holds stays.
void require_writable(std::string_view flag, const std::string& path);

}  // namespace allsum::cli
