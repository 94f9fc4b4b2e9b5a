// Writing results. A failure throws, with the cause.
#pragma once

#include <string>
#include <string_view>

namespace allsum::cli {

void print(std::string_view text);
void write_file(std::string_view flag, const std::string& path, std::string_view text);
// Finds a bad path before a long run starts. It leaves the file's content as it is.
void require_writable(std::string_view flag, const std::string& path);

}  // namespace allsum::cli
