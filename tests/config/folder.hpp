#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

namespace allsum::test {

// A temporary folder, one at a time.
struct Folder {
  std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("allsum-config-" + std::to_string(getpid()));
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::string write(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories((path / name).parent_path());
    std::ofstream(path / name) << content;
    return path / name;
  }
};

}  // namespace allsum::test
