#include "tests/nccl/driver/fake_nccl.hpp"

#include <dlfcn.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <future>

#include "common/base/text.hpp"
#include "common/config/environment.hpp"

namespace allsum::driver {
namespace {

template <class T>
constexpr bool kHasContext = requires(T table) { table.finalize; };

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

PluginError::PluginError(abi::Result code)
    : std::runtime_error(cat("the plugin returned ", static_cast<int>(code))), result(code) {}

void check(abi::Result result) {
  if (result != abi::Result::kSuccess) throw PluginError(result);
}

void expect(bool condition, const char* what) {
  if (!condition) throw std::logic_error(cat("expected ", what));
}

abi::Result error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const PluginError& error) {
    return error.result;
  }
  return abi::Result::kSuccess;
}

PluginLibrary::PluginLibrary() {
  const std::string name = config::variable("NCCL_NET_PLUGIN").value_or("allsum");
  const std::string file = name.find('/') == std::string::npos ? "libnccl-net-" + name + ".so" : name;
  library_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library_ == nullptr) throw std::runtime_error(dlerror());
}

PluginLibrary::~PluginLibrary() { dlclose(library_); }

void* PluginLibrary::symbol(const char* name) const {
  void* found = dlsym(library_, name);
  expect(found != nullptr, name);
  return found;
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

template <class Body>
void FakeNccl::net(const Body& body) {
  net7_ != nullptr ? body(*net7_) : body(*net11_);
}

template <class Body>
void FakeNccl::collnet(const Body& body) {
  expect(collnet7_ != nullptr || collnet11_ != nullptr, "CollNet to have started");
  collnet7_ != nullptr ? body(*collnet7_) : body(*collnet11_);
}

template <class Body>
void FakeNccl::either(Table table, const Body& body) {
  table == Table::kNet ? net(body) : collnet(body);
}

FakeNccl::FakeNccl() {
  // A CollNet that fails to start is dropped, and the net table stays.
  if (config::variable("DRIVER_ABI") == "7") {
    net7_ = &library_.table<abi::NetV7>("ncclNetPlugin_v7");
    check(net7_->init(print_log));
    collnet7_ = &library_.table<abi::CollNetV7>("ncclCollNetPlugin_v7");
    if (collnet7_->init(print_log) != abi::Result::kSuccess) collnet7_ = nullptr;
  } else {
    net11_ = &library_.table<abi::NetV11>("ncclNetPlugin_v11");
    int traffic_class = -1;
    const abi::Result result = net11_->init(&net_context_, 1, &traffic_class, print_log, nullptr);
    if (result != abi::Result::kSuccess) check(net11_->finalize(net_context_));  // as 2.28 does
    check(result);
    collnet11_ = &library_.table<abi::CollNetV11>("ncclCollNetPlugin_v11");
    if (collnet11_->init(&collnet_context_, 1, print_log) != abi::Result::kSuccess) collnet11_ = nullptr;
  }
}

FakeNccl::~FakeNccl() {
  if (net11_ != nullptr) net11_->finalize(net_context_);
  if (collnet11_ != nullptr) collnet11_->finalize(collnet_context_);
}

void FakeNccl::on_service_thread(const std::function<void()>& call) {
  const std::lock_guard one_at_a_time(service_mutex_);
  std::async(std::launch::async, call).get();
}

std::vector<std::string> FakeNccl::devices(Table table) {
  std::vector<std::string> lines;
  if (table == Table::kCollNet && collnet7_ == nullptr && collnet11_ == nullptr) return lines;
  either(table, [&](const auto& t) {
    expect(std::string(t.name) == "allsum", "the name that NCCL_NET gives");
    int count = -1;
    check(t.devices(&count));
    for (int i = 0; i < count; ++i) lines.push_back(describe(t.get_properties, i));
  });
  return lines;
}

void* FakeNccl::listen(Table table, Handle& handle) {
  void* listener = nullptr;
  on_service_thread([&] {
    either(table, [&]<class T>(const T& t) {
      if constexpr (kHasContext<T>) {
        check(t.listen(table == Table::kNet ? net_context_ : collnet_context_, 0, handle.data(), &listener));
      } else {
        check(t.listen(0, handle.data(), &listener));
      }
    });
  });
  return listener;
}

void FakeNccl::close_listen(Table table, void* listener) {
  on_service_thread([&] { either(table, [&](const auto& t) { check(t.close_listen(listener)); }); });
}

void* FakeNccl::reg_mr(Table table, void* comm, std::span<std::byte> memory) {
  void* region = nullptr;
  const auto bytes = static_cast<int>(memory.size());
  on_service_thread([&] {
    either(table,
           [&](const auto& t) { check(t.reg_mr(comm, memory.data(), bytes, abi::kHostPointer, &region)); });
  });
  expect(region != nullptr, "a region, without which NCCL skips deregMr");
  return region;
}

void FakeNccl::dereg_mr(Table table, void* comm, void* region) {
  on_service_thread([&] { either(table, [&](const auto& t) { check(t.dereg_mr(comm, region)); }); });
}

std::optional<size_t> FakeNccl::test(Table table, void* request) {
  int done = -1;
  int bytes = -1;
  either(table, [&](const auto& t) { check(t.test(request, &done, &bytes)); });
  return done != 0 ? std::optional(static_cast<size_t>(bytes)) : std::nullopt;
}

void* FakeNccl::connect(Handle& handle) {
  void* sender = nullptr;
  void* offload = nullptr;
  on_service_thread([&] {
    check(net7_ != nullptr ? net7_->connect(0, handle.data(), &sender, &offload)
                           : net11_->connect(net_context_, 0, handle.data(), &sender, &offload));
  });
  return sender;
}

void* FakeNccl::accept(void* listener) {
  void* receiver = nullptr;
  void* offload = nullptr;
  on_service_thread([&] { net([&](const auto& t) { check(t.accept(listener, &receiver, &offload)); }); });
  return receiver;
}

void* FakeNccl::isend(void* sender, std::span<std::byte> data, void* region) {
  void* request = nullptr;
  check(net7_ != nullptr
            ? net7_->isend(sender, data.data(), static_cast<int>(data.size()), 0, region, &request)
            : net11_->isend(sender, data.data(), data.size(), 0, region, nullptr, &request));
  return request;
}

void* FakeNccl::irecv(void* receiver, std::span<std::byte> data, void* region) {
  void* const hint = reinterpret_cast<void*>(1);  // "completion is optional"
  void* request = hint;
  void* pointer = data.data();
  void* profile = nullptr;
  size_t bytes = data.size();
  auto narrow = static_cast<int>(bytes);
  int tag = 0;
  check(net7_ != nullptr ? net7_->irecv(receiver, 1, &pointer, &narrow, &tag, &region, &request)
                         : net11_->irecv(receiver, 1, &pointer, &bytes, &tag, &region, &profile, &request));
  expect(request != hint, "irecv to overwrite the hint");
  return request;
}

void FakeNccl::close(CommRole role, void* comm) {
  on_service_thread([&] {
    if (role == CommRole::kGroup) return collnet([&](const auto& t) { check(t.close_coll(comm)); });
    net([&](const auto& t) { check(role == CommRole::kSender ? t.close_send(comm) : t.close_recv(comm)); });
  });
}

void* FakeNccl::connect_group(std::vector<Handle> handles, int rank, void* listener) {
  std::vector<void*> pointers;
  pointers.reserve(handles.size());
  for (Handle& handle : handles) pointers.push_back(handle.data());
  void* group = nullptr;
  on_service_thread([&] {
    collnet([&](const auto& t) {
      check(t.connect(pointers.data(), static_cast<int>(pointers.size()), rank, listener, &group));
      check(t.close_listen(listener));  // after a failure it is the plugin's to free
    });
  });
  expect(group != nullptr, "a group");
  return group;
}

bool FakeNccl::supports(int dtype, int op) {
  int supported = -1;
  collnet([&](const auto& t) { check(t.reduce_support(dtype, op, &supported)); });
  return supported != 0;
}

void* FakeNccl::iallreduce(void* group, void* in, void* out, size_t count, int dtype, int op, void* region) {
  void* request = nullptr;
  collnet([&](const auto& t) {
    check(t.iallreduce(group, in, out, static_cast<int>(count), dtype, op, region, region, &request));
  });
  return request;
}

}  // namespace allsum::driver
