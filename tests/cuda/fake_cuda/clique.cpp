#include "tests/cuda/fake_cuda/clique.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstring>

namespace allsum::fake_cuda {

struct Clique::Shared {
  static constexpr size_t kPiece = size_t{1} << 20;

  std::atomic<int> joined;
  std::atomic<uint32_t> arrivals;
  std::array<std::array<std::byte, kPiece>, kMostGpus> boxes;
};

Clique::Clique(std::string name, int size, int rank, const Device& device)
    : name_(std::move(name)), size_(size), rank_(rank), device_(device) {
  const int file = shm_open(name_.c_str(), O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, sizeof(Shared)) != 0) misuse("no shared memory");
  shared_ = static_cast<Shared*>(mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  close(file);
  if (++shared_->joined == size) shm_unlink(name_.c_str());
}

Clique::~Clique() {
  shm_unlink(name_.c_str());
  munmap(shared_, sizeof(Shared));
}

bool Clique::all_joined() const { return shared_->joined == size_; }

void Clique::barrier() {
  const uint32_t target = ++barriers_ * size_;
  uint32_t seen = ++shared_->arrivals;
  if (seen >= target) syscall(SYS_futex, &shared_->arrivals, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  for (; seen < target && !aborted_ && !device_.faulted; seen = shared_->arrivals) {
    const timespec limit{0, 5'000'000};
    syscall(SYS_futex, &shared_->arrivals, FUTEX_WAIT, seen, &limit, nullptr, 0);
  }
}

void Clique::share(const std::byte* mine, size_t bytes, const Reader& read) {
  std::vector<const std::byte*> boxes(size_);
  for (int rank = 0; rank < size_; ++rank) boxes[rank] = shared_->boxes[rank].data();
  for (size_t offset = 0; offset < bytes && !device_.faulted; offset += Shared::kPiece) {
    const size_t piece = std::min(Shared::kPiece, bytes - offset);
    if (mine && !aborted_) std::memcpy(shared_->boxes[rank_].data(), mine + offset, piece);
    barrier();
    read(boxes, offset, piece);
    barrier();
  }
}

}  // namespace allsum::fake_cuda
