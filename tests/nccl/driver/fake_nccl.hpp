// A stand-in for NCCL: it loads the plugin and calls either ABI version. As in NCCL, set-up and teardown run
// on another thread than the transfers, which run on the caller's.
#pragma once

#include <array>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "client/nccl/abi.hpp"

namespace allsum::driver {

namespace abi = nccl::abi;
using Handle = std::array<std::byte, abi::kHandleBytes>;

// The plugin returned an error.
struct PluginError : std::runtime_error {
  explicit PluginError(abi::Result code);
  abi::Result result;
};

void check(abi::Result result);
// Throws std::logic_error: the plugin broke the contract.
void expect(bool condition, const char* what);
// The code with which `call` failed.
abi::Result error_of(const std::function<void()>& call);

// Opens the plugin that NCCL_NET_PLUGIN gives by name or by path, with NCCL's flags.
class PluginLibrary {
 public:
  PluginLibrary();
  PluginLibrary(const PluginLibrary&) = delete;
  PluginLibrary& operator=(const PluginLibrary&) = delete;
  ~PluginLibrary();

  template <class Table>
  const Table& table(const char* name) const {
    return *static_cast<const Table*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;
  void* library_ = nullptr;
};

// Prints to standard error, after WARN or INFO.
[[gnu::format(printf, 5, 6)]] void print_log(int level, unsigned long flags, const char* file, int line,
                                             const char* format, ...);

enum class Table { kNet, kCollNet };
enum class CommRole { kSender, kReceiver, kGroup };

// One communicator. The version, 7 or 11, comes from DRIVER_ABI.
class FakeNccl {
 public:
  FakeNccl();
  FakeNccl(const FakeNccl&) = delete;
  FakeNccl& operator=(const FakeNccl&) = delete;
  ~FakeNccl();

  // One line for each device. Fields that never vary are checked, not shown.
  std::vector<std::string> devices(Table table);

  void* listen(Table table, Handle& handle);
  void close_listen(Table table, void* listener);
  void* reg_mr(Table table, void* comm, std::span<std::byte> memory);
  void dereg_mr(Table table, void* comm, void* region);
  void close(CommRole role, void* comm);
  // The size, once it is done.
  std::optional<size_t> test(Table table, void* request);

  // These four give null for "call again".
  void* connect(Handle& handle);
  void* accept(void* listener);
  void* isend(void* sender, std::span<std::byte> data, void* region);
  void* irecv(void* receiver, std::span<std::byte> data, void* region);

  void* connect_group(std::vector<Handle> handles, int rank, void* listener);
  bool supports(int dtype, int op);
  void* iallreduce(void* group, void* in, void* out, size_t count, int dtype, int op, void* region);

 private:
  // Calls `body` with this version's table, or with whichever of the two `table` names.
  template <class Body>
  void net(const Body& body);
  template <class Body>
  void collnet(const Body& body);
  template <class Body>
  void either(Table table, const Body& body);

  void on_service_thread(const std::function<void()>& call);

  PluginLibrary library_;
  const abi::NetV7* net7_ = nullptr;
  const abi::NetV11* net11_ = nullptr;
  const abi::CollNetV7* collnet7_ = nullptr;
  const abi::CollNetV11* collnet11_ = nullptr;
  void* net_context_ = nullptr;
  void* collnet_context_ = nullptr;
  std::mutex service_mutex_;
};

}  // namespace allsum::driver
