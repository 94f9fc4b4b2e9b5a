// A device pointer points to PROT_NONE pages, so host code faults on it. Its contents are kept elsewhere.
#include <sys/mman.h>

#include <cstring>

#include "tests/cuda/fake_cuda/device.hpp"

namespace allsum::fake_cuda {
namespace {

struct Allocation {
  Device* device;
  Memory kind;
  std::vector<std::byte> bytes;
};

std::mutex mutex;
auto& allocations = *new std::map<CUdeviceptr, Allocation, std::greater<>>;

void* pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Under the mutex.
auto holding(CUdeviceptr address) {
  const auto found = allocations.lower_bound(address);
  const bool inside = found != allocations.end() && address - found->first < found->second.bytes.size();
  return inside ? found : allocations.end();
}

double copy_rate() {
  const char* text = std::getenv("FAKE_CUDA_COPY_RATE");
  return text ? std::atof(text) : 0;
}

}  // namespace

Memory kind_of(CUdeviceptr address) {
  const std::lock_guard lock(mutex);
  const auto found = holding(address);
  return found == allocations.end() ? Memory::kUnknown : found->second.kind;
}

CUdeviceptr allocate(Device& device, Memory kind, size_t bytes) {
  if (bytes == 0) misuse("an allocation of no bytes");
  Allocation allocation{&device, kind, std::vector(bytes, std::byte{0xcd})};
  const auto address = reinterpret_cast<CUdeviceptr>(
      kind == Memory::kPinned ? allocation.bytes.data()
                              : mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  device.update([&] {
    ++device.activity.objects;
    if (kind == Memory::kPinned) device.activity.pinned_bytes += bytes;
  });
  const std::lock_guard lock(mutex);
  allocations.emplace(address, std::move(allocation));
  return address;
}

void release(Device& device, CUdeviceptr address) {
  const std::lock_guard lock(mutex);
  const auto entry = allocations.extract(address);
  if (!entry || (entry.mapped().kind == Memory::kDevice && entry.mapped().device != &device))
    misuse("a pointer was freed that is not this GPU's");
  Device& owner = *entry.mapped().device;
  const size_t bytes = entry.mapped().bytes.size();
  if (entry.mapped().kind == Memory::kDevice) munmap(pointer(address), bytes);
  owner.update([&] {
    --owner.activity.objects;
    if (entry.mapped().kind == Memory::kPinned) owner.activity.pinned_bytes -= bytes;
  });
}

std::byte* contents(const Device& device, Memory kind, CUdeviceptr address, size_t bytes) {
  const std::lock_guard lock(mutex);
  const auto found = holding(address);
  if (found == allocations.end()) misuse("the GPU was given a pointer that is freed or was never allocated");
  auto& [base, allocation] = *found;
  const bool reachable = kind == Memory::kPinned || allocation.device == &device;
  if (allocation.kind != kind || !reachable) misuse("a pointer of the wrong kind or GPU");
  if (bytes > allocation.bytes.size() - (address - base)) misuse("an access runs past its allocation");
  return allocation.bytes.data() + (address - base);
}

void launch(CUstream stream, std::function<void(const Translate&)> kernel) {
  stream->queue(Work::kOnDevice, [&device = stream->device, kernel = std::move(kernel)] {
    kernel([&](const void* on_device) {
      return contents(device, Memory::kDevice, reinterpret_cast<CUdeviceptr>(on_device), 1);
    });
  });
}

void queue_copy(CUstream stream, CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  const Memory target = kind_of(to);
  const Memory source = kind_of(from);
  if (target != Memory::kDevice && source != Memory::kDevice)
    misuse("a copy from host to host is synchronous");
  const Work work = target == source            ? Work::kOnDevice
                    : target == Memory::kDevice ? Work::kFromHost
                                                : Work::kToHost;
  stream->queue(work, [=, &device = stream->device, rate = work == Work::kOnDevice ? 0 : copy_rate()] {
    const auto find = [&](Memory kind, CUdeviceptr address) {
      return kind == Memory::kUnknown ? pointer(address) : contents(device, kind, address, bytes);
    };
    // Each direction has one engine, and its rate.
    std::unique_lock engine(device.copy_engines[work == Work::kToHost], std::defer_lock);
    if (rate > 0) engine.lock();
    const auto start = std::chrono::steady_clock::now();
    std::memcpy(find(target, to), find(source, from), bytes);
    if (rate > 0)
      std::this_thread::sleep_until(start + std::chrono::duration<double>(static_cast<double>(bytes) / rate));
  });
}

}  // namespace allsum::fake_cuda
