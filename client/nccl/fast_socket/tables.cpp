// Fast Socket as NCCL's net tables.
#include <cstring>
#include <map>
#include <memory>

#include "client/nccl/dialer.hpp"
#include "client/nccl/fast_socket/open_comm.hpp"
#include "client/nccl/fast_socket/receiver.hpp"
#include "client/nccl/fast_socket/sender.hpp"
#include "client/nccl/listener.hpp"
#include "common/base/text.hpp"
#include "common/config/per_process.hpp"

namespace allsum::nccl {
namespace {

using abi::Result;

struct ListenComm {
  Listener listener;
  std::optional<Clock::time_point> waiting_since;
};

// Connections being made, by their handles' secrets. NCCL calls connect until it succeeds and has no call to
// give up, so those abandoned by an abort must be found and closed here.
class PendingDials {
 public:
  // Empty until the sockets are ready.
  std::vector<net::Fd> advance(const Device& device, const Handle& handle, const NetSettings& settings) {
    if (!dialers_.contains(handle.secret))
      std::erase_if(dialers_, [](const auto& other) { return other.second.expired(); });
    const size_t count = kFirstDataSocket + settings.sockets;
    const auto place =
        dialers_.try_emplace(handle.secret, device, handle, 0, count - 1, count, settings.peer_timeout);
    auto entry = dialers_.extract(place.first);  // so that a dialer that throws is dropped
    if (entry.mapped().advance()) return std::move(entry.mapped().sockets());
    dialers_.insert(std::move(entry));
    return {};
  }

  void add_communicator() { ++communicators_; }

  void remove_communicator() {
    if (--communicators_ == 0) dialers_.clear();
  }

 private:
  std::map<Secret, Dialer> dialers_;
  int communicators_ = 0;
};

constinit config::PerProcess<PendingDials> pending_dials;

NetComm& connection(void* comm) { return *static_cast<NetComm*>(comm); }

Result init(abi::Logger logger) {
  set_logger(logger);
  return guarded([] { Plugin::get(); });
}

Result init(void** context, uint64_t /*comm_id*/, void* /*config*/, abi::Logger logger, void* /*profiler*/) {
  *context = nullptr;
  set_logger(logger);
  return guarded([&] {
    Plugin::get();
    const auto dialers = pending_dials.lock();
    dialers->add_communicator();
    *context = &*dialers;
  });
}

// The context may be null, since some versions of NCCL call it after a failed init, or a parent process's.
Result finalize(void* context) {
  return guarded([&] {
    const auto dialers = pending_dials.lock();
    if (context == &*dialers) dialers->remove_communicator();
  });
}

Result devices(int* count) {
  return guarded([&] { *count = static_cast<int>(Plugin::get().devices.size()); });
}

Result listen(int device, void* handle, void** listen_comm) {
  return guarded([&] {
    const Plugin& plugin = Plugin::get();
    auto* made = new ListenComm{Listener(plugin.device(device), kFirstDataSocket + kMaxDataSockets)};
    std::memset(handle, 0, abi::kHandleBytes);
    std::memcpy(handle, &made->listener.handle(), sizeof(Handle));
    *listen_comm = made;
  });
}

Result listen(void* /*context*/, int device, void* handle, void** listener) {
  return listen(device, handle, listener);
}

Result connect(int device, void* handle, void** sender, void** /*offload*/) {
  *sender = nullptr;
  return guarded([&] {
    const Plugin& plugin = Plugin::get();
    auto sockets =
        pending_dials.lock()->advance(plugin.device(device), Handle::read(handle), plugin.settings);
    if (!sockets.empty()) *sender = open_connection<Sender>(std::move(sockets)).release();
  });
}

Result connect(void* /*context*/, int device, void* handle, void** sender, void** offload) {
  return connect(device, handle, sender, offload);
}

Result accept(void* listener, void** receiver, void** /*offload*/) {
  *receiver = nullptr;
  return guarded([&] {
    ListenComm& listen_comm = *static_cast<ListenComm*>(listener);
    if (listen_comm.listener.advance()) {
      *receiver = open_connection<Receiver>(std::move(listen_comm.listener.sockets())).release();
      return;
    }
    if (!listen_comm.waiting_since) listen_comm.waiting_since = Clock::now();
    const Seconds limit = Plugin::get().settings.late_timeout;
    if (Clock::now() - *listen_comm.waiting_since > limit) {
      throw NcclError(Result::kRemoteError,
                      cat("a peer did not connect within ", format_seconds(limit),
                          " (ALLSUM_TIMEOUT); it has failed, cannot reach this node or lacks the plugin"));
    }
  });
}

Result dereg_mr(void* comm, void* region) {
  const std::unique_ptr<MemoryRegion> owned(static_cast<MemoryRegion*>(region));
  return guarded([&] {
    if (owned) connection(comm).release(*owned);
  });
}

Result post(void* comm, int buffers, void* data, size_t bytes, void** request) {
  *request = nullptr;  // it may hold a hint from NCCL
  return guarded([&] {
    if (buffers != 1) throw std::invalid_argument(cat("a receive takes one buffer, not ", buffers));
    *request = connection(comm).post(data, bytes);
  });
}

Result isend(void* sender, void* data, int bytes, int /*tag*/, void* /*region*/, void** request) {
  return post(sender, 1, data, static_cast<size_t>(bytes), request);
}

Result isend(void* sender, void* data, size_t bytes, int /*tag*/, void* /*region*/, void* /*profile*/,
             void** request) {
  return post(sender, 1, data, bytes, request);
}

Result irecv(void* receiver, int n, void** data, int* bytes, int* /*tags*/, void** /*regions*/,
             void** request) {
  return post(receiver, n, *data, static_cast<size_t>(std::max(*bytes, 0)), request);
}

Result irecv(void* receiver, int n, void** data, size_t* bytes, int* /*tags*/, void** /*regions*/,
             void** /*profiles*/, void** request) {
  return post(receiver, n, *data, *bytes, request);
}

// Host memory needs no flush.
Result iflush(void* /*receiver*/, int /*n*/, void** /*data*/, int* /*bytes*/, void** /*regions*/,
              void** request) {
  *request = nullptr;
  return Result::kSuccess;
}

Result test(void* pointer, int* done, int* bytes) {
  *done = 0;
  return guarded([&] {
    NetRequest& request = *static_cast<NetRequest*>(pointer);
    if (request.connection == nullptr) throw std::invalid_argument("a finished request was tested again");
    const std::optional<size_t> size = request.connection->test(request);
    *done = size ? 1 : 0;
    if (size && bytes != nullptr) *bytes = static_cast<int>(*size);
  });
}

// Each member's type selects the overload for that version.
template <class Table>
constexpr Table net_table() {
  Table table{
      .name = kPluginName,
      .init = init,
      .devices = devices,
      .get_properties = get_properties,
      .listen = listen,
      .connect = connect,
      .accept = accept,
      .reg_mr = reg_mr,
      .dereg_mr = dereg_mr,
      .isend = isend,
      .irecv = irecv,
      .iflush = iflush,
      .test = test,
      .close_send = close_and_destroy<NetComm>,
      .close_recv = close_and_destroy<NetComm>,
      .close_listen = destroy<ListenComm>,
  };
  if constexpr (abi::kHasContext<Table>) table.finalize = finalize;
  return table;
}

}  // namespace

// Not const, in case a version of NCCL fills in a member that it finds missing.
extern "C" {
[[gnu::visibility("default")]] constinit auto ncclNetPlugin_v7 = net_table<abi::NetV7>();
[[gnu::visibility("default")]] constinit auto ncclNetPlugin_v11 = net_table<abi::NetV11>();
}

}  // namespace allsum::nccl
