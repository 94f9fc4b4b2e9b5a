// The sizes and offsets that NCCL's headers give on 64-bit Linux. The test driver shares abi.hpp with the
// plugin, so without these a reordered member would show only under the real NCCL.
#include "client/nccl/abi.hpp"

#define AT(member, offset) (offsetof(T, member) == (offset))
#define LAYOUT(Type, bytes, offsets)          \
  static_assert([] {                          \
    using T = Type;                           \
    return sizeof(T) == (bytes) && (offsets); \
  }())

namespace allsum::nccl::abi {

static_assert(sizeof(Result) == 4);

LAYOUT(PropertiesV7, 56,
       AT(name, 0) && AT(pci_path, 8) && AT(guid, 16) && AT(pointer_support, 24) && AT(speed, 28) &&
           AT(port, 32) && AT(latency, 36) && AT(max_comms, 40) && AT(max_receives, 44) &&
           AT(device_type, 48) && AT(device_version, 52));

LAYOUT(PropertiesV11, 112,
       AT(name, 0) && AT(pci_path, 8) && AT(guid, 16) && AT(pointer_support, 24) &&
           AT(registration_is_global, 28) && AT(force_flush, 32) && AT(speed, 36) && AT(port, 40) &&
           AT(latency, 44) && AT(max_comms, 48) && AT(max_receives, 52) && AT(device_type, 56) &&
           AT(device_version, 60) && AT(merged_count, 64) && AT(merged, 68) && AT(max_p2p_bytes, 88) &&
           AT(max_collective_bytes, 96) && AT(max_multi_request_size, 104));

LAYOUT(PropertiesV12, 128,
       AT(merged, 68) && AT(max_p2p_bytes, 104) && AT(max_collective_bytes, 112) &&
           AT(max_multi_request_size, 120) && AT(rail, 124) && AT(plane, 126));

LAYOUT(NetV7, 152,
       AT(name, 0) && AT(init, 8) && AT(devices, 16) && AT(get_properties, 24) && AT(listen, 32) &&
           AT(connect, 40) && AT(accept, 48) && AT(reg_mr, 56) && AT(reg_mr_dma_buf, 64) &&
           AT(dereg_mr, 72) && AT(isend, 80) && AT(irecv, 88) && AT(iflush, 96) && AT(test, 104) &&
           AT(close_send, 112) && AT(close_recv, 120) && AT(close_listen, 128) && AT(get_device_mr, 136) &&
           AT(irecv_consumed, 144));

LAYOUT(NetV11, 176,
       AT(name, 0) && AT(init, 8) && AT(devices, 16) && AT(get_properties, 24) && AT(listen, 32) &&
           AT(connect, 40) && AT(accept, 48) && AT(reg_mr, 56) && AT(reg_mr_dma_buf, 64) &&
           AT(dereg_mr, 72) && AT(isend, 80) && AT(irecv, 88) && AT(iflush, 96) && AT(test, 104) &&
           AT(close_send, 112) && AT(close_recv, 120) && AT(close_listen, 128) && AT(get_device_mr, 136) &&
           AT(irecv_consumed, 144) && AT(make_virtual_device, 152) && AT(finalize, 160) &&
           AT(set_attributes, 168));

LAYOUT(CollNetV7, 120,
       AT(name, 0) && AT(init, 8) && AT(devices, 16) && AT(get_properties, 24) && AT(listen, 32) &&
           AT(connect, 40) && AT(reduce_support, 48) && AT(reg_mr, 56) && AT(reg_mr_dma_buf, 64) &&
           AT(dereg_mr, 72) && AT(iallreduce, 80) && AT(iflush, 88) && AT(test, 96) && AT(close_coll, 104) &&
           AT(close_listen, 112));

LAYOUT(CollNetV11, 152,
       AT(name, 0) && AT(init, 8) && AT(devices, 16) && AT(get_properties, 24) && AT(listen, 32) &&
           AT(connect, 40) && AT(reduce_support, 48) && AT(reg_mr, 56) && AT(reg_mr_dma_buf, 64) &&
           AT(dereg_mr, 72) && AT(iallreduce, 80) && AT(iallgather, 88) && AT(ireducescatter, 96) &&
           AT(iflush, 104) && AT(test, 112) && AT(close_coll, 120) && AT(close_listen, 128) &&
           AT(make_virtual_device, 136) && AT(finalize, 144));

LAYOUT(TunerV2, 32, AT(name, 0) && AT(init, 8) && AT(get_coll_info, 16) && AT(destroy, 24));

LAYOUT(TunerV3, 32, AT(name, 0) && AT(init, 8) && AT(get_coll_info, 16) && AT(destroy, 24));

LAYOUT(TunerV6, 40,
       AT(name, 0) && AT(init, 8) && AT(get_coll_info, 16) && AT(destroy, 24) && AT(get_chunk_size, 32));

}  // namespace allsum::nccl::abi
