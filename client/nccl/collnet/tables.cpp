// The reducers as NCCL's CollNet tables.
#include <cstring>

#include "client/nccl/collnet/causes.hpp"
#include "client/nccl/collnet/channels.hpp"
#include "client/nccl/collnet/decline.hpp"
#include "client/nccl/collnet/group.hpp"
#include "client/nccl/collnet/narrowing.hpp"
#include "client/nccl/fast_socket/wire.hpp"
#include "client/nccl/plugin.hpp"
#include "client/nccl/split/notices.hpp"

namespace allsum::nccl {
namespace {

using abi::Result;

constexpr size_t kMaxMembers = 1 << 16;

// Version 12 came with NCCL 2.30, in which the tuner needs no more channels.
template <bool kAddsChannels>
Result init(abi::Logger logger) {
  set_logger(logger);
  return guarded([] {
    if (kAddsChannels) add_channels();  // first, since a bad setting on one node must not change them
    if (!kAddsChannels) note_tunable_chunks();
    Plugin::get();
    if (!read_pool_settings().has_pool) log_info("ALLSUM_SERVERS is not set, so only Fast Socket is on");
  });
}

// NCCL does not finalize a CollNet that has no devices, so the context holds nothing.
template <bool kAddsChannels>
Result init(void** context, uint64_t /*comm_id*/, abi::Logger logger) {
  *context = nullptr;
  return init<kAddsChannels>(logger);
}

Result finalize(void* /*context*/) { return Result::kSuccess; }

Result devices(int* count) {
  return guarded(
      [&] { *count = read_pool_settings().has_pool ? static_cast<int>(Plugin::get().devices.size()) : 0; });
}

Result listen(int device, void* handle, void** member) {
  return guarded([&] {
    const Plugin& plugin = Plugin::get();
    auto* self = new GroupMember{plugin.device(device)};
    // An error returned from here would reach only this node, and the others would hang. So a failure leaves
    // the handle without an address, which makes connect fail on every node.
    guarded([&] {
      note_listen();
      if (const SplitNotices* split = find_split_notices()) split->on_listen();
      self->handle = describe_member(read_pool_settings());
      self->handle.link_handle =
          self->link_listener.emplace(self->device, kFirstDataSocket + kMaxDataSockets).handle();
      self->handle.handle = self->listener.emplace(self->device, kMaxMembers).handle();
    });
    static_assert(sizeof(MemberHandle) <= abi::kCollNetHandleBytes);
    std::memset(handle, 0, abi::kCollNetHandleBytes);
    std::memcpy(handle, &self->handle, sizeof self->handle);
    *member = self;
  });
}

Result listen(void* /*context*/, int device, void* handle, void** listener) {
  return listen(device, handle, listener);
}

Result connect(void** handles, int ranks, int rank, void* member, void** group) {
  *group = nullptr;
  const Result result = guarded([&] {
    if (member == nullptr || rank < 0 || rank >= ranks)
      throw std::invalid_argument("connect needs a listener and a rank");
    std::vector<MemberHandle> members(static_cast<size_t>(ranks));
    for (size_t i = 0; i < members.size(); ++i) std::memcpy(&members[i], handles[i], sizeof(MemberHandle));
    try {
      *group = new Group(*static_cast<GroupMember*>(member), members, rank);
    } catch (const Declined& reason) {
      warn_of_ring(reason.what());
    }
    note_verdict(members.size(), *group != nullptr);
  });
  if (*group != nullptr) return result;
  destroy<GroupMember>(member);  // NCCL closes it only after a success
  return result == Result::kSuccess ? Result::kSystemError : result;
}

Result reduce_support(int dtype, int op, int* supported) {
  *supported = is_supported(dtype, op) ? 1 : 0;
  return Result::kSuccess;
}

Result dereg_mr(void* group, void* region) {
  if (region == nullptr) return Result::kSuccess;  // regMr refused it, so no call uses it
  delete static_cast<MemoryRegion*>(region);
  return guarded([&] { static_cast<Group*>(group)->release(); });
}

template <class Count>
Result iallreduce(void* group, void* in, void* out, Count count, int dtype, int op, void* in_region,
                  void* out_region, void** request) {
  *request = nullptr;
  return guarded([&] {
    // In a CUDA graph, NCCL 2.21 to 2.23 hand over the program's buffers even though regMr refused them.
    if (in_region == nullptr || out_region == nullptr) {
      throw NcclError(
          Result::kInvalidUsage,
          "NCCL passed GPU memory for the reducers; set NCCL_GRAPH_REGISTER=0, or use NCCL 2.24 or later");
    }
    if (static_cast<size_t>(count) > kMaxMessageBytes)
      throw std::invalid_argument("an all-reduce's count is out of range");
    *request = static_cast<Group*>(group)->post(in, out, static_cast<size_t>(count), dtype, op);
  });
}

// Host memory needs no flush.
Result iflush(void* /*group*/, void* /*data*/, int /*bytes*/, void* /*region*/, void** request) {
  *request = nullptr;
  return Result::kSuccess;
}

Result test(void* request, int* done, int* bytes) {
  *done = 0;
  return guarded([&] {
    auto& pending = *static_cast<Group::CollRequest*>(request);
    if (bytes != nullptr) *bytes = static_cast<int>(pending.bytes);
    *done = pending.group->test(pending) ? 1 : 0;
  });
}

// Each member's type selects the overload for that version.
template <class Table>
constexpr Table collnet_table() {
  Table table{
      .name = kPluginName,
      .init = init<!std::is_same_v<Table, abi::CollNetV12>>,
      .devices = devices,
      .get_properties = get_properties,
      .listen = listen,
      .connect = connect,
      .reduce_support = reduce_support,
      .reg_mr = reg_mr,
      .dereg_mr = dereg_mr,
      .iallreduce = iallreduce,
      .iflush = iflush,
      .test = test,
      .close_coll = close_and_destroy<Group>,
      .close_listen = destroy<GroupMember>,
  };
  if constexpr (abi::kHasContext<Table>) table.finalize = finalize;
  return table;
}

}  // namespace

extern "C" {
[[gnu::visibility("default")]] constinit auto ncclCollNetPlugin_v7 = collnet_table<abi::CollNetV7>();
[[gnu::visibility("default")]] constinit auto ncclCollNetPlugin_v11 = collnet_table<abi::CollNetV11>();
// NCCL 2.30 wraps a v11 table's all-gather and reduce-scatter even when they are null, and would then choose
// and call them. It takes a v12 table as it is.
[[gnu::visibility("default")]] constinit auto ncclCollNetPlugin_v12 = collnet_table<abi::CollNetV12>();
}

}  // namespace allsum::nccl
