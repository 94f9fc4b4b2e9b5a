#include "client/cuda/board.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "common/net/socket.hpp"

namespace allsum::cuda {
namespace {

void* map_shared(const std::string& name, size_t bytes, bool create) {
  const net::Fd file(shm_open(name.c_str(), O_RDWR | (create ? O_CREAT | O_EXCL : 0), 0600));
  if (!file) return MAP_FAILED;
  // A full /dev/shm then gives an error now, not SIGBUS later.
  if (const int error = create ? posix_fallocate(file.get(), 0, static_cast<off_t>(bytes)) : 0) {
    errno = error;
    return MAP_FAILED;
  }
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
}

}  // namespace

Board::Board(const Topology& topology, std::string name) : topology_(topology) {
  const auto count = static_cast<size_t>(topology.seats());
  const bool create = topology.seat() == 0;
  void* memory =
      count > 1 ? map_shared(name, count * sizeof(Seat), create)
                : mmap(nullptr, sizeof(Seat), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const int error = errno;
  if (count > 1) name_ = std::move(name);
  if (memory == MAP_FAILED) {
    remove_name();
    throw Failure(ALLSUM_SYSTEM_ERROR,
                  "cannot share memory with the other ranks of this node: ", net::error_text(error),
                  ". Ranks with different /dev/shm need different values of NCCL_HOSTID");
  }
  seats_ = {static_cast<Seat*>(memory), count};
  if (!create) return;

  // The kernel marks a robust mutex when its holder dies, and a forked child does not keep it held.
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  for (Seat& seat : seats_) pthread_mutex_init(&seat.alive, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

Board::~Board() {
  remove_name();
  munmap(seats_.data(), seats_.size_bytes());
}

void Board::remove_name() {
  if (!name_.empty()) shm_unlink(name_.c_str());
  name_.clear();
}

void Board::take_seat() { pthread_mutex_lock(&mine().alive); }

void Board::leave_seat() {
  mine().gone = true;
  pthread_mutex_unlock(&mine().alive);
}

void Board::announce(uint64_t call, const Signature& signature) {
  mine().signatures[call % 2] = signature;
  mine().announced = call;
}

std::optional<int> Board::absent_from(uint64_t call) const {
  std::optional<int> absent;
  for (const Seat& seat : seats_) {
    if (seat.announced < call) {
      if (!absent) absent = rank_of(seat);
    } else if (seat.signatures[call % 2] != mine().signatures[call % 2]) {
      throw Failure(ALLSUM_MISMATCH, "ranks disagree on call ", call, ": rank ", topology_.rank(), " has ",
                    describe(mine().signatures[call % 2]), ", and rank ", rank_of(seat), " has ",
                    describe(seat.signatures[call % 2]));
    }
  }
  return absent;
}

void Board::set_returned(uint64_t slices) { mine().returned = slices; }

uint64_t Board::returned_to_all() const {
  uint64_t least = mine().returned;
  for (const Seat& seat : seats_) least = std::min(least, seat.returned.load());
  return least;
}

void Board::set_finished(uint64_t calls) { mine().finished = calls; }

bool Board::is_gone(Seat& seat) {
  const int result = pthread_mutex_trylock(&seat.alive);
  if (result == EOWNERDEAD) {
    seat.gone = true;
    pthread_mutex_consistent(&seat.alive);
  }
  if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&seat.alive);
  return seat.gone;
}

std::optional<int> Board::lost_before(uint64_t call) {
  for (Seat& seat : seats_) {
    if (&seat != &mine() && is_gone(seat) && seat.finished < call) return rank_of(seat);
  }
  return std::nullopt;
}

void Board::publish(const Failure& failure) {
  std::string_view(failure.what()).copy(mine().message.data(), mine().message.size() - 1);
  mine().status = failure.status();
}

std::optional<Failure> Board::neighbours_failure() const {
  for (const Seat& seat : seats_) {
    const allsum_status status = seat.status;
    if (status == ALLSUM_OK) continue;
    const bool its_own_trouble =
        status == ALLSUM_ABORTED || status == ALLSUM_SYSTEM_ERROR || status == ALLSUM_INVALID_ARGUMENT;
    return Failure(its_own_trouble ? ALLSUM_PEER_LOST : status, "rank ", rank_of(seat),
                   " on this node reports: ", seat.message.data());
  }
  return std::nullopt;
}

void Board::set_may_exit(bool may_exit) { mine().may_exit = may_exit; }

bool Board::neighbour_may_exit() {
  return std::ranges::any_of(
      seats_, [this](Seat& seat) { return &seat != &mine() && seat.may_exit && !is_gone(seat); });
}

}  // namespace allsum::cuda
