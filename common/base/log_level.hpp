#pragma once

namespace allsum {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

}  // namespace allsum
