// What NCCL 2.19 to 2.30 expects to find in a plugin, declared here so that the build needs no CUDA.
// The plugin exports net v7 and v11, CollNet v7, v11 and v12, and tuner v2, v3 and v6.
#pragma once

#include <cstddef>
#include <cstdint>

namespace allsum::nccl::abi {

enum class Result : int {
  kSuccess = 0,
  kSystemError = 2,
  kInternalError = 3,
  kInvalidArgument = 4,
  kInvalidUsage = 5,
  kRemoteError = 6,
};

constexpr size_t kHandleBytes = 128;
// Of a CollNet handle, NCCL 2.21 carries only this much.
constexpr size_t kCollNetHandleBytes = 120;
constexpr size_t kMaxRequests = 32;  // on one net connection
constexpr int kHostPointer = 1;

constexpr int kLogWarning = 2;
constexpr int kLogInfo = 3;
constexpr unsigned long kLogInit = 0x1;
constexpr unsigned long kLogNet = 0x10;
constexpr unsigned long kLogEverything = ~0UL;
using Logger = void (*)(int level, unsigned long flags, const char* file, int line, const char* format, ...);

constexpr int kAllReduce = 4;
constexpr int kTree = 0, kRing = 1, kCollNetDirect = 2, kCollNetChain = 3, kNvls = 4, kNvlsTree = 5;
constexpr int kLowLatency = 0, kSimple = 2;

struct PropertiesV7 {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int pointer_support;
  int speed;  // Mbit/s
  int port;
  float latency;
  int max_comms;
  int max_receives;
  int device_type;
  int device_version;
};

template <size_t kMaxMerged>
struct PropertiesWithLimits {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int pointer_support;
  int registration_is_global;
  int force_flush;
  int speed;
  int port;
  float latency;
  int max_comms;
  int max_receives;
  int device_type;
  int device_version;
  int merged_count;
  int merged[kMaxMerged];
  size_t max_p2p_bytes;
  size_t max_collective_bytes;
  int max_multi_request_size;
  int16_t rail;  // -1 for none. In version 11 these two are the struct's trailing padding
  int16_t plane;
};
using PropertiesV11 = PropertiesWithLimits<4>;
using PropertiesV12 = PropertiesWithLimits<8>;

// A member for GPU memory or offload, which we leave null. NCCL checks for that or never calls it.
using Unused = void (*)();

struct NetV7 {
  const char* name;
  Result (*init)(Logger logger);
  Result (*devices)(int* count);
  Result (*get_properties)(int device, PropertiesV7* properties);
  Result (*listen)(int device, void* handle, void** listener);
  Result (*connect)(int device, void* handle, void** sender, void** offload);
  Result (*accept)(void* listener, void** receiver, void** offload);
  Result (*reg_mr)(void* comm, void* data, int bytes, int pointer_type, void** region);
  Unused reg_mr_dma_buf;
  Result (*dereg_mr)(void* comm, void* region);
  Result (*isend)(void* sender, void* data, int bytes, int tag, void* region, void** request);
  Result (*irecv)(void* receiver, int n, void** data, int* bytes, int* tags, void** regions, void** request);
  Result (*iflush)(void* receiver, int n, void** data, int* bytes, void** regions, void** request);
  Result (*test)(void* request, int* done, int* bytes);
  Result (*close_send)(void* sender);
  Result (*close_recv)(void* receiver);
  Result (*close_listen)(void* listener);
  Unused get_device_mr;
  Unused irecv_consumed;
};

struct NetV11 {
  const char* name;
  Result (*init)(void** context, uint64_t comm_id, void* config, Logger logger, void* profiler);
  Result (*devices)(int* count);
  Result (*get_properties)(int device, PropertiesV11* properties);
  Result (*listen)(void* context, int device, void* handle, void** listener);
  Result (*connect)(void* context, int device, void* handle, void** sender, void** offload);
  Result (*accept)(void* listener, void** receiver, void** offload);
  Result (*reg_mr)(void* comm, void* data, size_t bytes, int pointer_type, void** region);
  Unused reg_mr_dma_buf;
  Result (*dereg_mr)(void* comm, void* region);
  Result (*isend)(void* sender, void* data, size_t bytes, int tag, void* region, void* profile,
                  void** request);
  Result (*irecv)(void* receiver, int n, void** data, size_t* bytes, int* tags, void** regions,
                  void** profiles, void** request);
  Result (*iflush)(void* receiver, int n, void** data, int* bytes, void** regions, void** request);
  Result (*test)(void* request, int* done, int* bytes);
  Result (*close_send)(void* sender);
  Result (*close_recv)(void* receiver);
  Result (*close_listen)(void* listener);
  Unused get_device_mr;
  Unused irecv_consumed;
  Unused make_virtual_device;
  Result (*finalize)(void* context);
  Unused set_attributes;
};

struct CollNetV7 {
  const char* name;
  Result (*init)(Logger logger);
  Result (*devices)(int* count);
  Result (*get_properties)(int device, PropertiesV7* properties);
  Result (*listen)(int device, void* handle, void** listener);
  Result (*connect)(void** handles, int ranks, int rank, void* listener, void** group);
  Result (*reduce_support)(int dtype, int op, int* supported);
  Result (*reg_mr)(void* group, void* data, int bytes, int pointer_type, void** region);
  Unused reg_mr_dma_buf;
  Result (*dereg_mr)(void* group, void* region);
  Result (*iallreduce)(void* group, void* in, void* out, int count, int dtype, int op, void* in_region,
                       void* out_region, void** request);
  Result (*iflush)(void* group, void* data, int bytes, void* region, void** request);
  Result (*test)(void* request, int* done, int* bytes);
  Result (*close_coll)(void* group);
  Result (*close_listen)(void* listener);
};

template <class Properties>
struct CollNetWithContext {
  const char* name;
  Result (*init)(void** context, uint64_t comm_id, Logger logger);
  Result (*devices)(int* count);
  Result (*get_properties)(int device, Properties* properties);
  Result (*listen)(void* context, int device, void* handle, void** listener);
  Result (*connect)(void** handles, int ranks, int rank, void* listener, void** group);
  Result (*reduce_support)(int dtype, int op, int* supported);
  Result (*reg_mr)(void* group, void* data, size_t bytes, int pointer_type, void** region);
  Unused reg_mr_dma_buf;
  Result (*dereg_mr)(void* group, void* region);
  Result (*iallreduce)(void* group, void* in, void* out, size_t count, int dtype, int op, void* in_region,
                       void* out_region, void** request);
  Unused iallgather;
  Unused ireducescatter;
  Result (*iflush)(void* group, void* data, int bytes, void* region, void** request);
  Result (*test)(void* request, int* done, int* bytes);
  Result (*close_coll)(void* group);
  Result (*close_listen)(void* listener);
  Unused make_virtual_device;
  Result (*finalize)(void* context);
};
using CollNetV11 = CollNetWithContext<PropertiesV11>;
using CollNetV12 = CollNetWithContext<PropertiesV12>;

// Version 11 gave each communicator a context, from init to finalize.
template <class Table>
constexpr bool kHasContext = requires(Table table) { table.finalize; };

struct TunerV2 {
  const char* name;
  Result (*init)(size_t ranks, size_t nodes, Logger logger, void** context);
  Result (*get_coll_info)(void* context, int function, size_t bytes, int collnet_ok, int nvls_ok,
                          int pipelined, int* algorithm, int* protocol, int* channels);
  Result (*destroy)(void* context);
};

// NCCL declares `costs` as float**, but passes a flat float[algorithms][protocols].
struct TunerV3 {
  const char* name;
  Result (*init)(size_t ranks, size_t nodes, Logger logger, void** context);
  Result (*get_coll_info)(void* context, int function, size_t bytes, int pipelined, float* costs,
                          int algorithms, int protocols, int* channels);
  Result (*destroy)(void* context);
};

struct TunerV6 {
  const char* name;
  Result (*init)(void** context, uint64_t comm_id, size_t ranks, size_t nodes, Logger logger, void* nvlink,
                 void* constants);
  Result (*get_coll_info)(void* context, int function, size_t bytes, int pipelined, float* costs,
                          int algorithms, int protocols, int registered, int* channels);
  Result (*destroy)(void* context);
  Result (*get_chunk_size)(void* context, int function, size_t bytes, int algorithm, int protocol,
                           int channels, size_t* chunk_bytes);
};

}  // namespace allsum::nccl::abi
