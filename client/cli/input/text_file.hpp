#pragma once

#include <string>
#include <string_view>

namespace allsum::cli {

struct TextFile {
  std::string name;  // for messages
  std::string text;  // UTF-8, with \n for every line end
};

// Throws std::invalid_argument, naming the flag and the file.
TextFile read_text_file(std::string_view flag, const std::string& path);

}  // namespace allsum::cli
