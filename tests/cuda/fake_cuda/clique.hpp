// One rank's end of a group of GPUs that exchange bytes through shared memory, in one process or several.
#pragma once

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <span>

#include "tests/cuda/fake_cuda/device.hpp"

namespace allsum::fake_cuda {

class Clique {
 public:
  Clique(std::string group_name, int group_size, int own_rank, const Device& device)
      : name(std::move(group_name)), size(group_size), rank(own_rank), device_(device) {
    const int file = shm_open(name.c_str(), O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof(Shared)) != 0) misuse("no shared memory");
    shared_ =
        static_cast<Shared*>(mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
    if (++shared_->joined == size) shm_unlink(name.c_str());
  }
  ~Clique() {
    shm_unlink(name.c_str());
    munmap(shared_, sizeof(Shared));
  }

  bool all_joined() const { return shared_->joined == size; }

  // An all-gather: calls `read` with every rank's bytes, a piece at a time. `mine` may be null.
  using Reader = std::function<void(std::span<const std::byte* const> by_rank, size_t offset, size_t bytes)>;
  void share(const std::byte* mine, size_t bytes, const Reader& read) {
    std::vector<const std::byte*> boxes(size);
    for (int other = 0; other < size; ++other) boxes[other] = shared_->boxes[other].data();
    for (size_t offset = 0; offset < bytes && !device_.faulted; offset += kPiece) {
      const size_t piece = std::min(kPiece, bytes - offset);
      if (mine && !aborted_) std::memcpy(shared_->boxes[rank].data(), mine + offset, piece);
      barrier();
      read(boxes, offset, piece);
      barrier();
    }
  }

  // A send if `from` is set, otherwise a receive.
  struct Transfer {
    int peer;
    const std::byte* from;
    std::byte* to;
    size_t bytes;
  };
  // All advance together, except that those with one peer and direction keep their order.
  void transfer(std::vector<Transfer> left) {
    while (!aborted_ && !device_.faulted) {
      std::erase_if(left, [](const Transfer& one) { return one.bytes == 0; });
      if (left.empty()) return;
      std::set<std::pair<Pipe*, bool>> taken;
      for (Transfer& one : left) {
        Pipe& pipe = one.from ? shared_->pipes[rank][one.peer] : shared_->pipes[one.peer][rank];
        if (taken.emplace(&pipe, one.from != nullptr).second) advance(one, pipe);
      }
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  // Like an aborted NCCL kernel, this rank stops waiting but still signals, so its peers may get garbage.
  void abort() { aborted_ = true; }

  const std::string name;
  const int size;
  const int rank;

 private:
  static constexpr size_t kPiece = size_t{1} << 20;

  struct Pipe {
    std::atomic<size_t> unread;  // of the whole message, of which `piece` holds the next bytes
    std::array<std::byte, size_t{1} << 14> piece;
  };

  struct Shared {
    std::atomic<int> joined;
    std::atomic<uint32_t> arrivals;
    std::array<std::array<std::byte, kPiece>, kMostGpus> boxes;
    std::array<std::array<Pipe, kMostGpus>, kMostGpus> pipes;  // by sender, then receiver
  };

  static void advance(Transfer& one, Pipe& pipe) {
    const size_t piece = std::min(one.bytes, pipe.piece.size());
    if (one.from && pipe.unread == 0) {
      std::memcpy(pipe.piece.data(), std::exchange(one.from, one.from + piece), piece);
      pipe.unread = std::exchange(one.bytes, one.bytes - piece);
    } else if (!one.from && pipe.unread > 0) {
      if (pipe.unread != one.bytes) misuse("a send and its receive differ in size");
      std::memcpy(std::exchange(one.to, one.to + piece), pipe.piece.data(), piece);
      one.bytes -= piece;
      pipe.unread = 0;
    }
  }

  void barrier() {
    const uint32_t target = ++barriers_ * size;
    uint32_t seen = ++shared_->arrivals;
    if (seen >= target) syscall(SYS_futex, &shared_->arrivals, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    for (; seen < target && !aborted_ && !device_.faulted; seen = shared_->arrivals) {
      const timespec limit{0, 5'000'000};
      syscall(SYS_futex, &shared_->arrivals, FUTEX_WAIT, seen, &limit, nullptr, 0);
    }
  }

  const Device& device_;
  Shared* shared_;
  uint32_t barriers_ = 0;
  std::atomic<bool> aborted_ = false;
};

}  // namespace allsum::fake_cuda
