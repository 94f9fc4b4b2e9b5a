#include "client/cli/output.hpp"

#include <cstdio>
#include <fstream>
#include <stdexcept>

#include "common/base/text.hpp"
#include "common/net/socket.hpp"

namespace allsum::cli {
namespace {

void write(std::string_view flag, const std::string& path, std::string_view text, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  if (file << text << std::flush) return;
  throw std::runtime_error(cat(flag, ": cannot write ", quote(path), ": ", net::error_text(errno)));
}

}  // namespace

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  throw std::runtime_error("standard output: " + net::error_text(errno));
}

void write_file(std::string_view flag, const std::string& path, std::string_view text) {
  write(flag, path, text, std::ios::trunc);
}

void require_writable(std::string_view flag, const std::string& path) {
  write(flag, path, "", std::ios::app);
}

}  // namespace allsum::cli
