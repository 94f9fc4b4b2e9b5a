// The driver's functions, under the names that CUDA 12.0 exports. If a newer cuda.h maps a call of the
// library's to a newer name, the library will not find it here, as it would not on a CUDA 12 driver.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <algorithm>

#include "tests/cuda/fake_cuda/device.hpp"

using namespace allsum::fake_cuda;

struct CUevent_st {
  Device& device;
  std::shared_ptr<bool> reached;  // by the latest record; under the device's mutex
};

namespace {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult count_objects(Device& device, int change) {
  device.count(&Activity::objects, change);
  return CUDA_SUCCESS;
}

CUresult on_stream(const char* function, CUstream given, const std::function<void(CUstream_st&)>& body) {
  return enter(function, [&](Device& device) {
    CUstream_st& stream = *device.resolve(given);
    if (&stream.device != &device) return CUDA_ERROR_INVALID_HANDLE;
    body(stream);
    return CUDA_SUCCESS;
  });
}

void wait_for_record(Device& device, const std::shared_ptr<bool>& reached) {
  std::unique_lock lock(device.mutex);
  device.changed.wait(lock, [&] { return !reached || *reached || device.faulted; });
}

std::atomic_ref<uint32_t> word_at(const Device& device, CUdeviceptr address) {
  if (address % 4 != 0) misuse("a stream memory operation on an unaligned address");
  return std::atomic_ref(*reinterpret_cast<uint32_t*>(contents(device, Memory::kPinned, address, 4)));
}

// CUDA's documents say only that freeing may synchronize. Here cuMemFree does and cuMemFreeHost does not.
CUresult free_memory(CUdeviceptr address, bool synchronize) {
  if (contexts().empty()) return CUDA_ERROR_INVALID_CONTEXT;
  Device& device = *contexts().back();
  const std::lock_guard lock(device.driver_lock);
  if (synchronize) device.synchronize();
  release(device, address);
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuInit(unsigned) { return gpu_count() > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ILLEGAL_ADDRESS     ? "an illegal memory access"
          : error == CUDA_ERROR_OUT_OF_MEMORY     ? "out of memory"
          : error == CUDA_ERROR_NO_BINARY_FOR_GPU ? "the fake CUDA runs no compiled kernel"
                                                  : "an error of the fake CUDA, or a function that it lacks";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = gpu_count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < gpu_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  *uuid = {{static_cast<char>(device)}};
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(&device_at(device));
  return count_objects(device_at(device), 1);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) { return count_objects(device_at(device), -1); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = contexts().empty() ? nullptr : reinterpret_cast<CUcontext>(contexts().back());
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (contexts().empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *device = contexts().back()->ordinal();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  contexts().push_back(reinterpret_cast<Device*>(context));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  if (contexts().empty()) misuse("a context was popped from an empty stack");
  cuCtxGetCurrent(context);
  contexts().pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  return enter("cuMemAlloc", [&](Device& device) {
    *address = allocate(device, Memory::kDevice, bytes);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  return enter("cuMemHostAlloc", [&](Device& device) {
    *memory = contents(device, Memory::kPinned, allocate(device, Memory::kPinned, bytes), bytes);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFree_v2(CUdeviceptr address) { return free_memory(address, true); }
CUresult cuMemFreeHost(void* memory) { return free_memory(reinterpret_cast<CUdeviceptr>(memory), false); }

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr* address, void* memory, unsigned) {
  *address = reinterpret_cast<CUdeviceptr>(memory);
  return kind_of(*address) == Memory::kPinned ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** data,
                                CUdeviceptr address) {
  if (count != 1 || *attributes != CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
    misuse("the fake CUDA knows only memory types");
  const Memory kind = kind_of(address);
  *static_cast<unsigned*>(*data) = kind == Memory::kDevice   ? CU_MEMORYTYPE_DEVICE
                                   : kind == Memory::kPinned ? CU_MEMORYTYPE_HOST
                                                             : 0;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream given) {
  if (kind_of(to) == Memory::kUnknown || kind_of(from) == Memory::kUnknown) {
    misuse("cuMemcpyAsync with pageable memory may block");
  }
  return on_stream("cuMemcpyAsync", given,
                   [&](CUstream_st& stream) { queue_copy(&stream, to, from, bytes); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  if (flags != CU_STREAM_NON_BLOCKING) misuse("a blocking stream would hold up the default stream");
  return enter("cuStreamCreateWithPriority", [&](Device& device) {
    *stream = new CUstream_st(device);
    return count_objects(device, 1);
  });
}

// The real one lets queued work finish. The fake cannot, since the stream object owns the thread.
CUresult cuStreamDestroy_v2(CUstream stream) {
  if (!stream->device.faulted && !stream->idle()) misuse("a stream was destroyed with work in it");
  count_objects(stream->device, -1);
  delete stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream given, CUstreamCaptureStatus* status) {
  return on_stream("cuStreamIsCapturing", given, [&](CUstream_st& stream) {
    *status = stream.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuStreamQuery(CUstream given) {
  bool idle = false;
  const CUresult result =
      on_stream("cuStreamQuery", given, [&](CUstream_st& stream) { idle = stream.idle(); });
  return result != CUDA_SUCCESS || idle ? result : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream given) {
  if (contexts().empty()) return CUDA_ERROR_INVALID_CONTEXT;
  contexts().back()->resolve(given)->synchronize();
  return contexts().back()->faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream given, CUevent event, unsigned) {
  return on_stream("cuStreamWaitEvent", given, [&](CUstream_st& stream) {
    stream.queue(Work::kOther,
                 [&device = event->device, reached = event->reached] { wait_for_record(device, reached); });
  });
}

CUresult cuStreamWaitValue32_v2(CUstream given, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  if (flags != CU_STREAM_WAIT_VALUE_GEQ) misuse("the fake CUDA waits only for greater or equal");
  return on_stream("cuStreamWaitValue32", given, [&](CUstream_st& stream) {
    stream.queue(Work::kValueWait, [=, &device = stream.device] {
      for (int nap = 20; !device.faulted && static_cast<int32_t>(word_at(device, address) - value) < 0;) {
        std::this_thread::sleep_for(std::chrono::microseconds(nap = std::min(nap * 2, 1000)));
      }
    });
  });
}

CUresult cuStreamWriteValue32_v2(CUstream given, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  if (flags != CU_STREAM_WRITE_VALUE_DEFAULT) misuse("a write with no fence could overtake a copy");
  return on_stream("cuStreamWriteValue32", given, [&](CUstream_st& stream) {
    stream.queue(Work::kValueWrite, [=, &device = stream.device] { word_at(device, address) = value; });
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return enter("cuEventCreate", [&](Device& device) {
    *event = new CUevent_st{device, nullptr};
    return count_objects(device, 1);
  });
}

CUresult cuEventDestroy_v2(CUevent event) {
  count_objects(event->device, -1);
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const std::lock_guard lock(event->device.mutex);
  if (event->device.faulted) return CUDA_ERROR_ILLEGAL_ADDRESS;
  return !event->reached || *event->reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  wait_for_record(event->device, event->reached);
  return event->device.faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream given) {
  return on_stream("cuEventRecord", given, [&](CUstream_st& stream) {
    event->reached = std::make_shared<bool>(false);
    stream.queue(Work::kOther, [&device = stream.device, reached = event->reached] {
      device.update([&] { *reached = true; });
    });
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
