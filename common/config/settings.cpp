#include "common/config/settings.hpp"

#include <unistd.h>

#include <algorithm>

#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/values.hpp"

namespace allsum::config {

std::optional<std::string> Setting::text() const { return variable(name); }

int64_t Setting::parse(std::string_view source, std::string_view value) const {
  const std::string word = lower_case(value);
  switch (kind) {
    case ValueKind::kSwitch:
      return parse_switch(source, value) ? 1 : 0;
    case ValueKind::kCount:
      return parse_integer(source, value, least, most);
    case ValueKind::kSize: {
      const auto bytes = static_cast<int64_t>(parse_bytes(source, value));
      if (bytes >= least && bytes <= most) return bytes;
      reject(source, value, cat("from ", format_bytes(least), " to ", format_bytes(most)));
    }
    case ValueKind::kTime: {
      const int64_t time = std::chrono::ceil<Duration>(parse_duration(source, value)).count();
      if (time >= least && time <= most) return time;
      reject(source, value,
             cat("from ", format_seconds(Duration(least)), " to ", format_seconds(Duration(most))));
    }
    case ValueKind::kWire:
      if (word == "exact") return static_cast<int64_t>(proto::Wire::kExact);
      if (word == "bf16" || word == "bfloat16") return static_cast<int64_t>(proto::Wire::kBf16);
      if (word == "fp16" || word == "float16") return static_cast<int64_t>(proto::Wire::kFp16);
      if (word == "int8") return static_cast<int64_t>(proto::Wire::kInt8);
      reject(source, value, "exact, bf16, fp16 or int8");
    case ValueKind::kLogLevel:
      if (word == "warning") return static_cast<int64_t>(LogLevel::kWarning);
      if (word == "info") return static_cast<int64_t>(LogLevel::kInfo);
      reject(source, value, "warning or info");
    case ValueKind::kText:
      break;
  }
  return 0;
}

std::vector<const Setting*> SettingTable::all() const {
  std::vector<const Setting*> settings;
  for (const Setting* setting = last; setting != nullptr; setting = setting->previous)
    settings.push_back(setting);
  return settings;
}

std::vector<std::string> unknown_variables() {
  const std::vector<const Setting*> known = kSettings.all();
  std::vector<std::string> unknown;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string name(text.substr(0, text.find('=')));
    // Kubernetes sets such variables for each service, and a pool's service is likely to be called allsum.
    if (name.find("_SERVICE_") != std::string::npos || name.find("_PORT") != std::string::npos) continue;
    if (name.starts_with("ALLSUM_") && std::ranges::find(known, name, &Setting::name) == known.end())
      unknown.push_back(name);
  }
  return unknown;
}

}  // namespace allsum::config
