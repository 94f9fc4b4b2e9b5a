#include "tests/nccl/driver/comms.hpp"

#include <algorithm>
#include <cstdio>

namespace allsum::driver {

Comm::Comm(FakeNccl& fake, CommRole role, void* comm, size_t bytes)
    : fake_(fake), role_(role), comm_(comm), memory_(bytes) {
  for (void*& region : regions_) region = fake.reg_mr(table(), comm, memory_);
}

Comm::~Comm() {
  fake_.dereg_mr(table(), comm_, regions_[0]);
  if (std::ranges::any_of(queues_, [](const auto& queue) { return !queue.empty(); })) {
    constexpr std::byte kFreed{0xfd};
    const std::vector untouched(memory_.size(), kFreed);
    std::ranges::copy(untouched, memory_.begin());
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (memory_ != untouched) {
      fprintf(stderr, "the plugin wrote to memory after deregMr\n");
      std::abort();
    }
  }
  memory_ = std::vector<std::byte>();
  fake_.dereg_mr(table(), comm_, regions_[1]);
  fake_.close(role_, comm_);
}

bool Comm::post(std::span<std::byte> data) {
  void* request = role_ == CommRole::kSender ? fake_.isend(comm_, data, regions_[0])
                                             : fake_.irecv(comm_, data, regions_[0]);
  expect(request != nullptr || in_flight() >= abi::kMaxRequests, "room for 32 requests");
  if (request != nullptr) queues_[0].push_back(request);
  return request != nullptr;
}

void Comm::post_allreduce(size_t queue, void* in, void* out, size_t count, int dtype, int op) {
  void* request = fake_.iallreduce(comm_, in, out, count, dtype, op, regions_[0]);
  expect(request != nullptr, "a request, since NCCL would retry without testing");
  queues_.at(queue).push_back(request);
}

std::optional<size_t> Comm::test(size_t queue) {
  if (in_flight(queue) == 0) return std::nullopt;
  const std::optional<size_t> bytes = fake_.test(table(), queues_[queue].front());
  if (bytes) queues_[queue].pop_front();
  return bytes;
}

size_t Comm::wait() {
  std::optional<size_t> bytes;
  wait_for("a request to finish", [&] { return (bytes = test()).has_value(); });
  return *bytes;
}

Neighbours::Neighbours(FakeNccl& fake, FileBootstrap& world, size_t bytes)
    : Neighbours(
          fake, [&](const Handle& mine) { return world.all_gather(mine)[(world.rank() + 1) % world.size()]; },
          bytes) {}

Neighbours::Neighbours(FakeNccl& fake, const std::function<Handle(const Handle&)>& exchange, size_t bytes) {
  Handle mine{};
  void* listener = fake.listen(Table::kNet, mine);
  expect(fake.accept(listener) == nullptr, "accept to return at once when nobody has called");
  Handle theirs = exchange(mine);
  try {
    // One thread drives both, so a plugin that blocked in either would deadlock the ring.
    wait_for("connections", [&] {
      if (void* comm = next ? nullptr : fake.connect(theirs))
        next.emplace(fake, CommRole::kSender, comm, bytes);
      if (void* comm = previous ? nullptr : fake.accept(listener))
        previous.emplace(fake, CommRole::kReceiver, comm, bytes);
      return next && previous;
    });
  } catch (...) {
    fake.close_listen(Table::kNet, listener);
    throw;
  }
  fake.close_listen(Table::kNet, listener);
}

void* connect_group(FakeNccl& fake, FileBootstrap& world) {
  expect(!fake.devices(Table::kCollNet).empty(), "a CollNet device");
  Handle mine{};
  void* listener = fake.listen(Table::kCollNet, mine);
  return fake.connect_group(world.all_gather(mine), static_cast<int>(member_of(world)), listener);
}

}  // namespace allsum::driver
