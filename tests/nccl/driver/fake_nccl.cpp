#include "tests/nccl/driver/fake_nccl.hpp"

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <future>

#include "common/config/environment.hpp"

namespace allsum::driver {
namespace {

template <class Properties>
std::string describe(abi::Result (*get)(int, Properties*), int index) {
  Properties p;
  std::memset(&p, 0x5a, sizeof p);  // NCCL does not clear it
  check(get(index, &p));
  expect(p.pointer_support == abi::kHostPointer && p.port == 0 && p.latency == 0 && p.max_comms == 65536 &&
             p.max_receives == 1 && p.device_type == 0 && p.device_version == 0,
         "a host-memory device");
  if constexpr (std::is_same_v<Properties, abi::PropertiesV11>) {
    expect(p.registration_is_global == 0 && p.force_flush == 0 && p.merged_count == 1 &&
               p.merged[0] == index && p.max_multi_request_size == 1,
           "a plain device");
    for (const size_t limit : {p.max_p2p_bytes, p.max_collective_bytes}) {
      expect(limit >= 1 && limit <= size_t{1} << 40, "a size limit that NCCL accepts");
    }
  }
  return cat(p.name, " speed=", p.speed, " guid=", p.guid, " pci=", p.pci_path ? p.pci_path : "none");
}

}  // namespace

abi::Result error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const PluginError& error) {
    return error.result;
  }
  return abi::Result::kSuccess;
}

PluginLibrary::PluginLibrary(const char* variable) {
  const std::string name = config::variable(variable).value_or("allsum");
  const std::string file = name.find('/') == std::string::npos ? "libnccl-net-" + name + ".so" : name;
  library_.reset(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL));
  if (library_ == nullptr) throw std::runtime_error(dlerror());
}

void print_log(int level, unsigned long /*flags*/, const char* /*file*/, int /*line*/, const char* format,
               ...) {
  std::array<char, 1024> line{};  // NCCL's limit
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line.data(), line.size(), format, arguments);
  va_end(arguments);
  fprintf(stderr, "%s %s\n", level == abi::kLogWarning ? "WARN" : "INFO", line.data());
}

FakeNccl::FakeNccl(const char* plugin_variable) : library(plugin_variable) {
  // A CollNet that fails to start is dropped, and the net table stays.
  if (config::variable("DRIVER_ABI") == "7") {
    net7 = &library.table<abi::NetV7>("ncclNetPlugin_v7");
    check(net7->init(print_log));
    collnet7 = &library.table<abi::CollNetV7>("ncclCollNetPlugin_v7");
    if (collnet7->init(print_log) != abi::Result::kSuccess) collnet7 = nullptr;
  } else {
    net11 = &library.table<abi::NetV11>("ncclNetPlugin_v11");
    int traffic_class = -1;
    const abi::Result result = net11->init(&net_context, 1, &traffic_class, print_log, nullptr);
    if (result != abi::Result::kSuccess) check(net11->finalize(net_context));  // as 2.28 does
    check(result);
    if (!library.has("ncclCollNetPlugin_v11")) return;  // a benchmark's peer
    collnet11 = &library.table<abi::CollNetV11>("ncclCollNetPlugin_v11");
    if (collnet11->init(&collnet_context, 1, print_log) != abi::Result::kSuccess) collnet11 = nullptr;
  }
}

FakeNccl::~FakeNccl() {
  if (net11 != nullptr) net11->finalize(net_context);
  if (collnet11 != nullptr) collnet11->finalize(collnet_context);
}

void FakeNccl::on_service_thread(const std::function<void()>& call) {
  const std::lock_guard one_at_a_time(service_mutex);
  std::async(std::launch::async, call).get();
}

std::vector<std::string> FakeNccl::devices(Table table) const {
  std::vector<std::string> lines;
  if (table == Table::kCollNet && collnet7 == nullptr && collnet11 == nullptr) return lines;
  either(table, [&](const auto& t) {
    expect(std::string(t.name) == "allsum", "the name that NCCL_NET gives");
    int count = -1;
    const abi::Result result = t.devices(&count);
    for (int i = 0; i < count; ++i) lines.push_back(describe(t.get_properties, i));
    return result;
  });
  return lines;
}

void* FakeNccl::connect(Handle& handle) {
  void* sender = nullptr;
  void* offload = nullptr;
  on_service_thread([&] {
    check(net7 != nullptr ? net7->connect(0, handle.data(), &sender, &offload)
                          : net11->connect(net_context, 0, handle.data(), &sender, &offload));
  });
  return sender;
}

}  // namespace allsum::driver
