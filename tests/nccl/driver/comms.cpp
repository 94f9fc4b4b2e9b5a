#include "tests/nccl/driver/comms.hpp"

#include <algorithm>
#include <cstdio>

#include "tests/support/copy_bytes.hpp"

namespace allsum::driver {

Listening::Listening(FakeNccl& communicator, Table kind) : fake(communicator), table(kind) {
  void* context = table == Table::kNet ? fake.net_context : fake.collnet_context;
  fake.manage(table, [&]<class T>(const T& t) {
    if constexpr (abi::kHasContext<T>) {
      return t.listen(context, 0, handle.data(), &comm);
    } else {
      return t.listen(0, handle.data(), &comm);
    }
  });
}

Listening::~Listening() {
  if (comm != nullptr) fake.manage(table, [&](const auto& t) { return t.close_listen(comm); });
}

void* Listening::accept() {
  void* receiver = nullptr;
  void* offload = nullptr;
  fake.on_service_thread(
      [&] { fake.net([&](const auto& t) { return t.accept(comm, &receiver, &offload); }); });
  return receiver;
}

Comm::Comm(FakeNccl& fake, CommRole role, void* comm, size_t bytes)
    : fake_(fake), role_(role), comm_(comm), memory_(bytes) {
  for (void*& region : regions_) {
    fake.manage(table(), [&](const auto& t) {
      return t.reg_mr(comm, memory_.data(), static_cast<int>(bytes), abi::kHostPointer, &region);
    });
    expect(region != nullptr, "a region, without which NCCL skips deregMr");
  }
}

Comm::~Comm() {
  deregister(regions_[0]);
  if (std::ranges::any_of(queues_, [](const auto& queue) { return !queue.empty(); })) {
    constexpr std::byte kFreed{0xfd};
    const std::vector untouched(memory_.size(), kFreed);
    copy_bytes(untouched, memory_.data());
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (memory_ != untouched) {
      fprintf(stderr, "the plugin wrote to memory after deregMr\n");
      std::abort();
    }
  }
  memory_ = std::vector<std::byte>();
  deregister(regions_[1]);
  fake_.on_service_thread([&] {
    if (role_ == CommRole::kGroup) return fake_.collnet([&](const auto& t) { return t.close_coll(comm_); });
    fake_.net(
        [&](const auto& t) { return (role_ == CommRole::kSender ? t.close_send : t.close_recv)(comm_); });
  });
}

void Comm::deregister(void* region) {
  fake_.manage(table(), [&](const auto& t) { return t.dereg_mr(comm_, region); });
}

bool Comm::post(std::span<std::byte> data) {
  void* const hint = reinterpret_cast<void*>(1);  // on a receive, "completion is optional"
  void* request = role_ == CommRole::kSender ? nullptr : hint;
  void* pointer = data.data();
  void* region = regions_[0];
  void* profile = nullptr;
  size_t bytes = data.size();
  auto narrow = static_cast<int>(bytes);
  int tag = 0;
  if (role_ == CommRole::kSender) {
    check(fake_.net7 != nullptr ? fake_.net7->isend(comm_, pointer, narrow, tag, region, &request)
                                : fake_.net11->isend(comm_, pointer, bytes, tag, region, profile, &request));
  } else {
    check(fake_.net7 != nullptr
              ? fake_.net7->irecv(comm_, 1, &pointer, &narrow, &tag, &region, &request)
              : fake_.net11->irecv(comm_, 1, &pointer, &bytes, &tag, &region, &profile, &request));
  }
  expect(request != hint, "irecv to overwrite the hint");
  expect(request != nullptr || in_flight() >= abi::kMaxRequests, "room for 32 requests");
  if (request != nullptr) queues_[0].push_back(request);
  return request != nullptr;
}

void Comm::post_allreduce(size_t queue, void* in, void* out, size_t count, proto::Dtype dtype, proto::Op op,
                          bool registered) {
  void* region = registered ? regions_[0] : nullptr;
  void* request = nullptr;
  fake_.collnet([&](const auto& t) {
    return t.iallreduce(comm_, in, out, static_cast<int>(count), static_cast<int>(dtype),
                        static_cast<int>(op), region, region, &request);
  });
  expect(request != nullptr, "a request, since NCCL would retry without testing");
  queues_.at(queue).push_back(request);
}

std::optional<size_t> Comm::test(size_t queue) {
  if (in_flight(queue) == 0) return std::nullopt;
  int done = -1;
  int bytes = -1;
  fake_.either(table(), [&](const auto& t) { return t.test(queues_[queue].front(), &done, &bytes); });
  if (done == 0) return std::nullopt;
  queues_[queue].pop_front();
  return static_cast<size_t>(bytes);
}

size_t Comm::wait() {
  std::optional<size_t> bytes;
  wait_for("a request to finish", [&] { return (bytes = test()).has_value(); });
  return *bytes;
}

Neighbours::Neighbours(FakeNccl& fake, FileBootstrap& world, size_t bytes)
    : Neighbours(fake, bytes, [&](const Listening& ours) {
        return world.all_gather(ours.handle)[(world.rank() + 1) % world.size()];
      }) {}

Neighbours::Neighbours(FakeNccl& fake, size_t bytes, const std::function<Handle(Listening&)>& exchange) {
  Listening ours(fake, Table::kNet);
  expect(ours.accept() == nullptr, "accept to return at once when nobody has called");
  Handle theirs = exchange(ours);
  // One thread drives both, so a plugin that blocked in either would deadlock the ring.
  wait_for("connections", [&] {
    if (void* comm = next ? nullptr : fake.connect(theirs))
      next.emplace(fake, CommRole::kSender, comm, bytes);
    if (void* comm = previous ? nullptr : ours.accept())
      previous.emplace(fake, CommRole::kReceiver, comm, bytes);
    return next && previous;
  });
}

void* connect_group(FakeNccl& fake, FileBootstrap& world) {
  expect(!fake.devices(Table::kCollNet).empty(), "a CollNet device");
  Listening ours(fake, Table::kCollNet);
  std::vector<Handle> handles = world.all_gather(ours.handle);
  for (Handle& handle : handles)
    std::fill(handle.begin() + abi::kCollNetHandleBytes, handle.end(), std::byte{0xa5});
  std::vector<void*> pointers(handles.size());
  std::ranges::transform(handles, pointers.begin(), [](Handle& handle) { return handle.data(); });
  void* group = nullptr;
  fake.on_service_thread([&] {
    fake.collnet([&](const auto& t) {
      const abi::Result result = t.connect(pointers.data(), static_cast<int>(pointers.size()),
                                           static_cast<int>(member_of(world)), ours.comm, &group);
      if (result != abi::Result::kSuccess) ours.comm = nullptr;  // then it is the plugin's to free
      return result;
    });
  });
  expect(group != nullptr, "a group");
  return group;
}

}  // namespace allsum::driver
