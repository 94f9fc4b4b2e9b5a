// Every ALLSUM_ variable, declared once. All the libraries and programs read theirs through kSettings, and
// tests/config holds docs/settings.md to it.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/log_level.hpp"
#include "common/base/time.hpp"
#include "proto/limits.hpp"
#include "proto/wire.hpp"

namespace allsum::config {

// One variable. An empty value counts as unset. A bad one throws std::invalid_argument, naming the variable.
struct Setting {
  enum class ValueKind { kText, kSwitch, kCount, kSize, kTime, kWire, kLogLevel };

  // Links the new setting into the list that ends at `last`.
  constexpr Setting(const Setting*& last, const char* variable_name, ValueKind value_kind = ValueKind::kText)
      : previous(std::exchange(last, this)), name(variable_name), kind(value_kind) {}
  Setting(const Setting&) = delete;

  std::optional<std::string> text() const;
  // `value` as a count, bytes, nanoseconds or an enumerator. `source` names it in the error.
  int64_t parse(std::string_view source, std::string_view value) const;

  const Setting* previous;
  const char* name;
  ValueKind kind;
  std::optional<int64_t> raw_default;  // none where the reader works the default out, or needs none
  int64_t least = 0;
  int64_t most = INT64_MAX;
};

template <class T, Setting::ValueKind kKind>
class TypedSetting : public Setting {
 public:
  constexpr TypedSetting(const Setting*& last, const char* variable_name, std::optional<T> fallback,
                         std::optional<T> low = {}, std::optional<T> high = {})
      : Setting(last, variable_name, kKind) {
    if (fallback) raw_default = raw(*fallback);
    if (low) least = raw(*low);
    if (high) most = raw(*high);
  }

  constexpr T default_value() const { return T(raw_default.value()); }
  T read() const { return read_or(default_value()); }
  T read_or(T fallback) const {
    const auto value = text();
    return value ? T(parse(name, *value)) : fallback;
  }

 private:
  static constexpr int64_t raw(Duration value) { return value.count(); }
  static constexpr int64_t raw(auto value) { return static_cast<int64_t>(value); }
};

// The columns are the name, the default, and the least and the most that the variable may be set to.
struct SettingTable {
  using Switch = TypedSetting<bool, Setting::ValueKind::kSwitch>;
  using Count = TypedSetting<uint32_t, Setting::ValueKind::kCount>;
  using Size = TypedSetting<uint64_t, Setting::ValueKind::kSize>;
  using TimeSpan = TypedSetting<Duration, Setting::ValueKind::kTime>;
  using ms = std::chrono::milliseconds;
  using s = std::chrono::seconds;
  static constexpr std::nullopt_t kComputed = std::nullopt;

  std::vector<const Setting*> all() const;

  const Setting* last = nullptr;

  // Workers
  Setting servers{last, "ALLSUM_SERVERS"};
  Setting token{last, "ALLSUM_TOKEN"};
  Setting token_file{last, "ALLSUM_TOKEN_FILE"};
  Setting job{last, "ALLSUM_JOB"};
  Switch encrypt{last, "ALLSUM_ENCRYPT", false};
  TimeSpan timeout{last, "ALLSUM_TIMEOUT", s(600)};
  TimeSpan silence{last, "ALLSUM_SILENCE", s(5), ms(200), s(24 * 3600)};
  TimeSpan host_silence{last, "ALLSUM_HOST_SILENCE", s(60), ms(200), s(24 * 3600)};
  TypedSetting<proto::Wire, Setting::ValueKind::kWire> wire{last, "ALLSUM_WIRE", proto::Wire::kExact};
  TypedSetting<LogLevel, Setting::ValueKind::kLogLevel> log_level{last, "ALLSUM_LOG_LEVEL",
                                                                  LogLevel::kWarning};
  Size chunk{last, "ALLSUM_CHUNK", 32 << 10, proto::kMinChunkBytes, proto::kMaxChunkBytes};
  Size window{last, "ALLSUM_WINDOW", 256 << 20};
  Count lanes{last, "ALLSUM_LANES", kComputed, 1, proto::kMaxLanes};
  Count threads{last, "ALLSUM_THREADS", kComputed, 1, 256};
  Switch balance{last, "ALLSUM_BALANCE", true};
  Switch skip_zeros{last, "ALLSUM_SKIP_ZEROS", true};
  Switch shared_memory{last, "ALLSUM_SHARED_MEMORY", true};
  Switch own_reducer{last, "ALLSUM_OWN_REDUCER", true};

  // Set by `allsum run`
  Setting own_reducer_at{last, "ALLSUM_OWN_REDUCER_AT"};
  Setting private_pool{last, "ALLSUM_PRIVATE_POOL"};
  Setting run_socket{last, "ALLSUM_RUN_SOCKET"};

  // Workers and Fast Socket
  Size net_zero_copy_bytes{last, "ALLSUM_NET_ZERO_COPY_BYTES", 32 << 10};
  Count net_busy_poll{last, "ALLSUM_NET_BUSY_POLL", 50, 0, 1'000'000};

  // The NCCL plugin
  Count net_sockets{last, "ALLSUM_NET_SOCKETS", 4, 1, 16};
  Count net_threads{last, "ALLSUM_NET_THREADS", kComputed, 0, 64};
  Size net_direct_bytes{last, "ALLSUM_NET_DIRECT_BYTES", kComputed};
  Count net_speed{last, "ALLSUM_NET_SPEED", kComputed, 1, 100'000'000};
  TimeSpan net_timeout{last, "ALLSUM_NET_TIMEOUT", s(900)};  // as long as TCP retransmits for NCCL's sockets
  TimeSpan nccl_pool_wait{last, "ALLSUM_NCCL_POOL_WAIT", s(60)};
  Size nccl_min_bytes{last, "ALLSUM_NCCL_MIN_BYTES", 64 << 10};
  Switch nccl_split{last, "ALLSUM_NCCL_SPLIT", true};

  // GPU buffers. A copy of 2 MiB reaches the bus's rate, and a few dozen cover a fast link's round trip.
  Size cuda_memory{last, "ALLSUM_CUDA_MEMORY", 64 << 20};
  Size cuda_slice{last, "ALLSUM_CUDA_SLICE", 2 << 20};

  // Read by the Python package
  Switch strict{last, "ALLSUM_STRICT", false};
  Setting prefix{last, "ALLSUM_PREFIX"};
};

inline constexpr SettingTable kSettings;

// The environment's ALLSUM_ variables that the table lacks.
std::vector<std::string> unknown_variables();

}  // namespace allsum::config
