// Connections and groups with their buffers, made and torn down in NCCL's order.
#pragma once

#include <deque>

#include "proto/types.hpp"
#include "tests/nccl/driver/bootstrap.hpp"

namespace allsum::driver {

// A listener, and the handle that it gave out.
struct Listening {
  Listening(FakeNccl& communicator, Table kind);
  Listening(const Listening&) = delete;
  ~Listening();

  // Null means "call again".
  void* accept();

  FakeNccl& fake;
  Table table;
  Handle handle{};
  void* comm = nullptr;
};

enum class CommRole { kSender, kReceiver, kGroup };

// A comm and the memory registered with it. Teardown frees the memory right after the first deregMr, and with
// requests abandoned first makes sure that nothing writes to it any more.
class Comm {
 public:
  Comm(FakeNccl& fake, CommRole role, void* comm, size_t bytes);
  Comm(const Comm&) = delete;
  Comm& operator=(const Comm&) = delete;
  ~Comm();

  std::span<std::byte> memory() { return memory_; }

  // A send or a receive. False if the plugin asks to be called again.
  bool post(std::span<std::byte> data);
  // A group's calls go in one of several queues, each of which is tested on its own.
  void post_allreduce(size_t queue, void* in, void* out, size_t count, proto::Dtype dtype,
                      proto::Op op = proto::Op::kSum, bool registered = true);

  size_t in_flight(size_t queue = 0) const { return queues_.at(queue).size(); }
  // Tests the oldest request only. Gives its size once it is done.
  std::optional<size_t> test(size_t queue = 0);
  size_t wait();
  void deregister(void* region);

 private:
  Table table() const { return role_ == CommRole::kGroup ? Table::kCollNet : Table::kNet; }

  FakeNccl& fake_;
  CommRole role_;
  void* comm_;
  std::vector<std::byte> memory_;
  std::array<void*, 2> regions_{};
  std::array<std::deque<void*>, 8> queues_;
};

// To the next rank and from the previous one; a lone rank talks to itself.
struct Neighbours {
  Neighbours(FakeNccl& fake, FileBootstrap& world, size_t bytes);
  // `exchange` gives the next rank's handle, once we listen.
  Neighbours(FakeNccl& fake, size_t bytes,
             const std::function<Handle(Listening&)>& exchange = &Listening::handle);

  std::optional<Comm> next;
  std::optional<Comm> previous;
};

// Members are numbered in the reverse of their handles' order, as when ranks interleave across nodes.
void* connect_group(FakeNccl& fake, FileBootstrap& world);
inline size_t member_of(const FileBootstrap& world) { return world.size() - 1 - world.rank(); }

}  // namespace allsum::driver
