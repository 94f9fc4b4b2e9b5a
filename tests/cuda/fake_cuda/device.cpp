#include "tests/cuda/fake_cuda/device.hpp"

#include <cstdio>
#include <cstdlib>
#include <random>

namespace allsum::fake_cuda {
namespace {

constexpr int kQueueLength = 48;

Behaviour behaviour;

// Never destroyed, since a program may exit with streams running.
auto& devices() {
  static auto* all = new std::array<Device, kMostGpus>;
  return *all;
}

}  // namespace

void misuse(const char* what) {
  std::fprintf(stderr, "fake CUDA: %s\n", what);
  std::abort();
}

int gpu_count() {
  const char* text = std::getenv("FAKE_CUDA_GPUS");
  return text ? std::atoi(text) : kMostGpus;
}

Device& device_at(int ordinal) { return devices().at(ordinal); }

int Device::ordinal() const { return static_cast<int>(this - devices().data()); }

void Device::update(const std::function<void()>& change) {
  const std::lock_guard lock(mutex);
  change();
  changed.notify_all();
}

void Device::synchronize() {
  std::unique_lock lock(mutex);
  ++activity.frees;
  changed.wait(lock, [this] { return activity.queued == 0; });
  --activity.frees;
}

CUstream Device::resolve(CUstream stream) {
  static std::mutex making;
  const std::lock_guard lock(making);
  if (!stream && !default_stream) default_stream = new CUstream_st(*this);
  return stream ? stream : default_stream;
}

std::vector<Device*>& contexts() {
  thread_local std::vector<Device*> stack;
  return stack;
}

CUresult enter(const char* function, const std::function<CUresult(Device&)>& body) {
  if (contexts().empty()) return CUDA_ERROR_INVALID_CONTEXT;
  Device& device = *contexts().back();
  if (behaviour.on_call) behaviour.on_call(device.ordinal(), function);
  const std::lock_guard driver(device.driver_lock);
  {
    const std::lock_guard lock(device.mutex);
    const auto entry = device.calls_until_failure.find(function);
    if (entry != device.calls_until_failure.end() && --entry->second == 0) return CUDA_ERROR_OUT_OF_MEMORY;
  }
  return device.faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : body(device);
}

void reset(const Behaviour& next) {
  behaviour = next;
  for (Device& device : devices()) {
    delete std::exchange(device.default_stream, nullptr);
    device.update([&] {
      device.faulted = device.nccl_broken = false;
      device.holds.clear();
      device.calls_until_failure.clear();
      device.streams_made = 0;
      device.activity.nccl_calls = 0;
    });
  }
}

void hold(int gpu, Work work) {
  device_at(gpu).update([&] { device_at(gpu).holds.insert(work); });
}

void resume(int gpu, Work work) {
  device_at(gpu).update([&] { device_at(gpu).holds.erase(work); });
}

void fault(int gpu) {
  device_at(gpu).update([&] { device_at(gpu).faulted = true; });
}

void fail_call(int gpu, const std::string& function, int nth) {
  device_at(gpu).update([&] { device_at(gpu).calls_until_failure[function] = nth; });
}

void break_nccl(int gpu) { device_at(gpu).nccl_broken = true; }

Activity activity(int gpu) {
  const std::lock_guard lock(device_at(gpu).mutex);
  return device_at(gpu).activity;
}

}  // namespace allsum::fake_cuda

using namespace allsum::fake_cuda;

CUstream_st::CUstream_st(Device& owner) : device(owner) {
  const std::lock_guard lock(device.mutex);
  thread_ = std::thread(&CUstream_st::serve, this,
                        (behaviour.seed * kMostGpus + device.ordinal()) * 1000 + device.streams_made++);
}

CUstream_st::~CUstream_st() {
  device.update([this] { stopping_ = true; });
  has_items_.notify_one();
  thread_.join();
}

void CUstream_st::queue(Work work, std::function<void()> body) {
  if (capturing) misuse("work was queued on a stream under capture");
  std::unique_lock lock(device.mutex);
  device.changed.wait(lock, [this] { return !behaviour.one_queue || device.activity.queued < kQueueLength; });
  ++device.activity.queued;
  items_.push_back({work, device.submitted++, std::move(body)});
  has_items_.notify_one();
}

bool CUstream_st::idle() {
  const std::lock_guard lock(device.mutex);
  return items_.empty();
}

void CUstream_st::synchronize() {
  std::unique_lock lock(device.mutex);
  device.changed.wait(lock, [this] { return items_.empty(); });
}

void CUstream_st::serve(uint64_t seed) {
  std::mt19937_64 random(seed);
  std::unique_lock lock(device.mutex);
  while (true) {
    has_items_.wait(lock, [this] { return stopping_ || !items_.empty(); });
    if (items_.empty()) return;
    Item item = std::move(items_.front());
    device.changed.wait(lock, [&] { return !behaviour.one_queue || device.completed == item.number; });
    ++device.activity.held;
    device.changed.wait(lock, [&] { return device.faulted || !device.holds.contains(item.work); });
    --device.activity.held;
    device.activity.value_waits += item.work == Work::kValueWait;
    device.activity.collectives += item.work == Work::kCollective;
    lock.unlock();

    if (random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 400));
    if (!device.faulted) item.body();
    item.body = nullptr;

    lock.lock();
    device.activity.value_waits -= item.work == Work::kValueWait;
    device.activity.collectives -= item.work == Work::kCollective;
    items_.pop_front();
    --device.activity.queued;
    ++device.completed;
    device.changed.notify_all();
  }
}
