#include "common/config/environment.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <stdexcept>
#include <system_error>

#include "common/base/text.hpp"
#include "common/config/settings.hpp"
#include "common/config/values.hpp"

namespace allsum::config {

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || trim(value).empty()) return std::nullopt;
  return std::string(trim(value));
}

std::vector<Endpoint> pool_from_environment() {
  const auto servers = kSettings.servers.text();
  return servers ? parse_pool(kSettings.servers.name, *servers) : std::vector<Endpoint>();
}

Duration option_as_duration(const char* name, double seconds) {
  if (!(seconds > 0)) reject(name, std::to_string(seconds), "seconds above zero");
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(std::min(seconds, 1e9)));
}

Timeouts resolve_timeouts(double timeout_seconds, double join_timeout_seconds) {
  const Duration call = timeout_seconds != 0 ? option_as_duration("options.timeout_seconds", timeout_seconds)
                                             : kSettings.timeout.read();
  return {call, join_timeout_seconds != 0
                    ? option_as_duration("options.join_timeout_seconds", join_timeout_seconds)
                    : call};
}

std::string token_from_environment() {
  const auto token = kSettings.token.text();
  const auto path = kSettings.token_file.text();
  if (!path) return token.value_or("");
  std::string from_file = read_token_file(kSettings.token_file.name, *path);
  if (token && *token != from_file) {
    throw std::invalid_argument("ALLSUM_TOKEN and ALLSUM_TOKEN_FILE hold different tokens; set only one");
  }
  return from_file;
}

std::string read_token_file(std::string_view name, const std::string& path) {
  const auto bad_file = [&](std::string_view why) {
    return std::invalid_argument(cat(name, " names ", quote(path), ", which ", why));
  };
  constexpr size_t kMaxBytes = 4096;
  std::string content(kMaxBytes + 1, '\0');
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const ssize_t size = file < 0 ? -1 : read(file, content.data(), content.size());
  const int error = errno;
  if (file >= 0) close(file);
  if (size < 0) throw bad_file("cannot be read: " + std::generic_category().message(error));
  if (static_cast<size_t>(size) > kMaxBytes) throw bad_file("is longer than 4096 bytes");

  std::string_view token(content.data(), static_cast<size_t>(size));
  // Notepad and PowerShell start a file with a byte order mark.
  if (token.starts_with("\xff\xfe") || token.starts_with("\xfe\xff"))
    throw bad_file("is UTF-16; save it as UTF-8");
  if (token.starts_with("\xef\xbb\xbf")) token.remove_prefix(3);
  if (trim(token).empty()) throw bad_file("is empty");
  return std::string(trim(token));
}

}  // namespace allsum::config
