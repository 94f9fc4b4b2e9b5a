// A stand-in for NCCL: it loads the plugin and calls either ABI version. As in NCCL, set-up and teardown run
// on another thread than the transfers, which run on the caller's.
#pragma once

#include <dlfcn.h>

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "client/nccl/abi.hpp"
#include "common/base/text.hpp"

namespace allsum::driver {

namespace abi = nccl::abi;
using Handle = std::array<std::byte, abi::kHandleBytes>;

// The plugin returned an error.
struct PluginError : std::runtime_error {
  explicit PluginError(abi::Result code)
      : std::runtime_error(cat("the plugin returned ", static_cast<int>(code))), result(code) {}
  abi::Result result;
};

inline void check(abi::Result result) {
  if (result != abi::Result::kSuccess) throw PluginError(result);
}

// Throws if the plugin broke the contract.
inline void expect(bool condition, const char* what) {
  if (!condition) throw std::logic_error(cat("expected ", what));
}

// The code with which `call` failed.
abi::Result error_of(const std::function<void()>& call);

// Opens the plugin that `variable` gives by name or by path, with NCCL's flags.
class PluginLibrary {
 public:
  explicit PluginLibrary(const char* variable = "NCCL_NET_PLUGIN");

  bool has(const char* name) const { return dlsym(library_.get(), name) != nullptr; }
  template <class Table>
  const Table& table(const char* name) const {
    const void* found = dlsym(library_.get(), name);
    expect(found != nullptr, name);
    return *static_cast<const Table*>(found);
  }

 private:
  std::unique_ptr<void, int (*)(void*)> library_{nullptr, dlclose};
};

// Prints to standard error, after WARN or INFO.
[[gnu::format(printf, 5, 6)]] void print_log(int level, unsigned long flags, const char* file, int line,
                                             const char* format, ...);

enum class Table { kNet, kCollNet };

// One communicator. DRIVER_ABI gives the version, 7 or 11, and the other version's tables stay null.
struct FakeNccl {
  explicit FakeNccl(const char* plugin_variable = "NCCL_NET_PLUGIN");
  ~FakeNccl();

  // These call `body` with this version's table, and check the result that it returns.
  void net(const auto& body) const { check(net7 != nullptr ? body(*net7) : body(*net11)); }
  void collnet(const auto& body) const {
    expect(collnet7 != nullptr || collnet11 != nullptr, "CollNet to have started");
    check(collnet7 != nullptr ? body(*collnet7) : body(*collnet11));
  }
  void either(Table table, const auto& body) const { table == Table::kNet ? net(body) : collnet(body); }

  void on_service_thread(const std::function<void()>& call);
  // either() on the service thread, for set-up and teardown.
  void manage(Table table, const auto& body) {
    on_service_thread([&] { either(table, body); });
  }

  // One line for each device. Fields that never vary are checked, not shown.
  std::vector<std::string> devices(Table table) const;
  // Null means "call again".
  void* connect(Handle& handle);

  PluginLibrary library;
  const abi::NetV7* net7 = nullptr;
  const abi::NetV11* net11 = nullptr;
  const abi::CollNetV7* collnet7 = nullptr;
  const abi::CollNetV11* collnet11 = nullptr;
  void* net_context = nullptr;
  void* collnet_context = nullptr;
  std::mutex service_mutex;
};

}  // namespace allsum::driver
