#include "tests/nccl/driver/comms.hpp"

#include <algorithm>
#include <cstdio>

namespace allsum::driver {

Comm::Comm(Host& host, Role role, void* comm, size_t bytes)
    : host_(host), role_(role), comm_(comm), memory_(bytes) {
  for (void*& region : regions_) region = host.reg_mr(table(), comm, memory_);
}

Comm::~Comm() {
  host_.dereg_mr(table(), comm_, regions_[0]);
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
  host_.dereg_mr(table(), comm_, regions_[1]);
  if (role_ == Role::kSender) host_.close_send(comm_);
  if (role_ == Role::kReceiver) host_.close_recv(comm_);
  if (role_ == Role::kGroup) host_.close_group(comm_);
}

bool Comm::post(std::span<std::byte> data) {
  void* request =
      role_ == Role::kSender ? host_.isend(comm_, data, regions_[0]) : host_.irecv(comm_, data, regions_[0]);
  expect(request != nullptr || in_flight() >= abi::kMaxRequests, "room for 32 requests");
  if (request != nullptr) queues_[0].push_back(request);
  return request != nullptr;
}

void Comm::post_allreduce(size_t queue, void* in, void* out, size_t count, int dtype, int op) {
  void* request = host_.iallreduce(comm_, in, out, count, dtype, op, regions_[0]);
  expect(request != nullptr, "a request, since NCCL would retry without testing");
  queues_.at(queue).push_back(request);
}

std::optional<size_t> Comm::test(size_t queue) {
  if (in_flight(queue) == 0) return std::nullopt;
  const std::optional<size_t> bytes = host_.test(table(), queues_[queue].front());
  if (bytes) queues_[queue].pop_front();
  return bytes;
}

size_t Comm::wait() {
  std::optional<size_t> bytes;
  wait_for("a request to finish", [&] { return (bytes = test()).has_value(); });
  return *bytes;
}

Neighbours::Neighbours(Host& host, Job& job, size_t bytes)
    : Neighbours(
          host, [&](const Handle& mine) { return job.all_gather(mine)[(job.rank() + 1) % job.size()]; },
          bytes) {}

Neighbours::Neighbours(Host& host, const std::function<Handle(const Handle&)>& exchange, size_t bytes) {
  Handle mine{};
  void* listener = host.listen(Table::kNet, mine);
  expect(host.accept(listener) == nullptr, "accept to return at once when nobody has called");
  Handle theirs = exchange(mine);
  try {
    // One thread drives both, so a plugin that blocked in either would deadlock the ring.
    wait_for("connections", [&] {
      if (void* comm = next ? nullptr : host.connect(theirs)) next.emplace(host, Role::kSender, comm, bytes);
      if (void* comm = previous ? nullptr : host.accept(listener))
        previous.emplace(host, Role::kReceiver, comm, bytes);
      return next && previous;
    });
  } catch (...) {
    host.close_listen(Table::kNet, listener);
    throw;
  }
  host.close_listen(Table::kNet, listener);
}

void* connect_group(Host& host, Job& job) {
  expect(!host.devices(Table::kCollNet).empty(), "a CollNet device");
  Handle mine{};
  void* listener = host.listen(Table::kCollNet, mine);
  return host.connect_group(job.all_gather(mine), static_cast<int>(member_of(job)), listener);
}

}  // namespace allsum::driver
