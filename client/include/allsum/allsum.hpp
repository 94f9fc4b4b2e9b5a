// A header-only C++17 wrapper over allsum.h: ownership, element types, and exceptions in place of statuses.
#pragma once

#include <allsum/allsum.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace allsum {

// allsum_failure describes the fields.
class Error : public std::runtime_error {
 public:
  Error(allsum_status status, const char* message) : std::runtime_error(message), status_(status) {}

  // Why `comm` has ended, or with no communicator this thread's last failure.
  static Error of(const allsum_comm* comm = nullptr) {
    allsum_failure failure{};
    failure.size = sizeof failure;
    if (const allsum_status status = allsum_comm_failure(comm, &failure, nullptr, 0); status != ALLSUM_OK)
      return {status, allsum_last_error()};
    Error error(failure.status, failure.message);
    error.reducer_ = failure.reducer != nullptr ? failure.reducer : "";
    error.call_ = failure.call;
    error.ranks_.resize(static_cast<size_t>(failure.rank_count));
    allsum_comm_failure(comm, &failure, error.ranks_.data(), failure.rank_count);
    return error;
  }

  allsum_status status() const noexcept { return status_; }
  const std::vector<int>& ranks() const noexcept { return ranks_; }
  const std::string& reducer() const noexcept { return reducer_; }  // empty if none
  allsum_ticket call() const noexcept { return call_; }

 private:
  allsum_status status_;
  std::vector<int> ranks_;
  std::string reducer_;
  allsum_ticket call_ = 0;
};

// Throws on a failure; otherwise says whether the call has finished.
inline bool check(allsum_status status) {
  if (status != ALLSUM_OK && status != ALLSUM_IN_PROGRESS) throw Error::of();
  return status == ALLSUM_OK;
}

template <class T>
constexpr allsum_dtype dtype_of() {
  if constexpr (std::is_same_v<T, float>) {
    return ALLSUM_FLOAT32;
  } else if constexpr (std::is_same_v<T, double>) {
    return ALLSUM_FLOAT64;
  } else {
    static_assert(std::is_integral_v<T> && !std::is_same_v<T, bool> && sizeof(T) != 2 && sizeof(T) <= 8,
                  "no allsum_dtype for this element type: use the overload that takes one");
    if (sizeof(T) == 1) return std::is_signed_v<T> ? ALLSUM_INT8 : ALLSUM_UINT8;
    if (sizeof(T) == 4) return std::is_signed_v<T> ? ALLSUM_INT32 : ALLSUM_UINT32;
    return std::is_signed_v<T> ? ALLSUM_INT64 : ALLSUM_UINT64;
  }
}

struct Options : allsum_options {
  Options() : allsum_options(ALLSUM_OPTIONS_INIT) {}
};

// allsum_change describes the fields.
struct Change {
  int generation = 0;
  std::vector<int> gone;
  int joined = 0;
  allsum_ticket last_call = 0;
};

// A call in flight. Its buffers must stay alive until it has finished or the communicator has ended.
class [[nodiscard]] Request {
 public:
  Request(allsum_comm* comm, allsum_ticket ticket) : comm_(comm), ticket_(ticket) {}

  bool test() const { return check(allsum_test(comm_, ticket_)); }
  void wait() const { check(allsum_wait(comm_, ticket_)); }
  bool wait_for(std::chrono::duration<double> limit) const {
    return check(allsum_wait_for(comm_, ticket_, limit.count()));
  }

 private:
  allsum_comm* comm_;
  allsum_ticket ticket_;
};

// allsum.h describes each call. Those that start with `i` return at once.
class Communicator {
 public:
  // Joins the job; what `options` leaves unset comes from the environment.
  explicit Communicator(const allsum_options& options = Options()) {
    allsum_comm* comm = nullptr;
    check(allsum_comm_create(&options, &comm));
    comm_.reset(comm);
  }

  // Asks to join a running job.
  static Communicator join(const allsum_options& options = Options()) {
    allsum_comm* comm = nullptr;
    check(allsum_comm_join(&options, &comm));
    return Communicator(comm);
  }

  // Both make this the job's next generation, after which the Requests of the one before must not be used.
  // regroup() says whether there is one.
  // Meanwhile other threads may call abort(), exclude() and counters().
  void shrink() { change_with(allsum_comm_shrink); }
  bool regroup() { return change_with(allsum_comm_regroup); }
  void leave() { check(allsum_comm_leave(get())); }
  void exclude(const std::vector<int>& ranks) {
    const std::lock_guard<std::mutex> lock(guard_->mutex);
    check(allsum_comm_exclude(get(), ranks.data(), static_cast<int>(ranks.size())));
  }
  Change change() const {
    allsum_change change{};
    change.size = sizeof change;
    check(allsum_comm_change(get(), &change, nullptr, 0));
    std::vector<int> gone(static_cast<size_t>(change.gone_count));
    check(allsum_comm_change(get(), &change, gone.data(), change.gone_count));
    return {change.generation, gone, change.joined, change.last_call};
  }

  allsum_comm* get() const { return comm_.get(); }
  int rank() const { return allsum_comm_rank(get()); }
  int world_size() const { return allsum_comm_world_size(get()); }
  void abort() {
    if (!guard_) return;  // it has been moved from
    const std::lock_guard<std::mutex> lock(guard_->mutex);
    guard_->is_aborted = true;
    allsum_comm_abort(get());
  }

  allsum_counters counters() const {
    allsum_counters result{};
    result.size = sizeof result;
    const std::lock_guard<std::mutex> lock(guard_->mutex);
    check(allsum_comm_counters(get(), &result));
    return result;
  }
  allsum_reducer_counters reducer_counters(int index) const {
    allsum_reducer_counters result{};
    result.size = sizeof result;
    check(allsum_comm_reducer_counters(get(), index, &result));
    return result;
  }

  Request iallreduce(const void* in, void* out, size_t count, allsum_dtype dtype, allsum_op op) {
    return post(allsum_iallreduce, in, out, count, dtype, op);
  }
  Request ireduce_scatter(const void* in, void* out, size_t count, allsum_dtype dtype, allsum_op op) {
    return post(allsum_ireduce_scatter, in, out, count, dtype, op);
  }
  Request iallgather(const void* in, void* out, size_t count, allsum_dtype dtype) {
    return post(allsum_iallgather, in, out, count, dtype);
  }
  Request ibroadcast(const void* in, void* out, size_t count, allsum_dtype dtype, int root) {
    return post(allsum_ibroadcast, in, out, count, dtype, root);
  }
  Request ireduce(const void* in, void* out, size_t count, allsum_dtype dtype, allsum_op op, int root) {
    return post(allsum_ireduce, in, out, count, dtype, op, root);
  }
  Request ibarrier() { return post(allsum_ibarrier); }

  void allreduce(const void* in, void* out, size_t count, allsum_dtype dtype, allsum_op op) {
    iallreduce(in, out, count, dtype, op).wait();
  }
  void reduce_scatter(const void* in, void* out, size_t count, allsum_dtype dtype, allsum_op op) {
    ireduce_scatter(in, out, count, dtype, op).wait();
  }
  void allgather(const void* in, void* out, size_t count, allsum_dtype dtype) {
    iallgather(in, out, count, dtype).wait();
  }
  void broadcast(const void* in, void* out, size_t count, allsum_dtype dtype, int root) {
    ibroadcast(in, out, count, dtype, root).wait();
  }
  void reduce(const void* in, void* out, size_t count, allsum_dtype dtype, allsum_op op, int root) {
    ireduce(in, out, count, dtype, op, root).wait();
  }
  void barrier() { ibarrier().wait(); }

  // The same, with the type taken from the pointers.

  template <class T>
  Request iallreduce(const T* in, T* out, size_t count, allsum_op op = ALLSUM_SUM) {
    return iallreduce(in, out, count, dtype_of<T>(), op);
  }
  template <class T>
  Request ireduce_scatter(const T* in, T* out, size_t count, allsum_op op = ALLSUM_SUM) {
    return ireduce_scatter(in, out, count, dtype_of<T>(), op);
  }
  template <class T>
  Request iallgather(const T* in, T* out, size_t count) {
    return iallgather(in, out, count, dtype_of<T>());
  }
  template <class T>
  Request ibroadcast(const T* in, T* out, size_t count, int root) {
    return ibroadcast(in, out, count, dtype_of<T>(), root);
  }
  template <class T>
  Request ireduce(const T* in, T* out, size_t count, allsum_op op, int root) {
    return ireduce(in, out, count, dtype_of<T>(), op, root);
  }

  template <class T>
  void allreduce(const T* in, T* out, size_t count, allsum_op op = ALLSUM_SUM) {
    allreduce(in, out, count, dtype_of<T>(), op);
  }
  template <class T>
  void reduce_scatter(const T* in, T* out, size_t count, allsum_op op = ALLSUM_SUM) {
    reduce_scatter(in, out, count, dtype_of<T>(), op);
  }
  template <class T>
  void allgather(const T* in, T* out, size_t count) {
    allgather(in, out, count, dtype_of<T>());
  }
  template <class T>
  void broadcast(const T* in, T* out, size_t count, int root) {
    broadcast(in, out, count, dtype_of<T>(), root);
  }
  template <class T>
  void reduce(const T* in, T* out, size_t count, allsum_op op, int root) {
    reduce(in, out, count, dtype_of<T>(), op, root);
  }

 private:
  struct Destroy {
    void operator()(allsum_comm* comm) const { allsum_comm_destroy(comm); }
  };

  // Keeps other threads off a generation that is being replaced.
  struct Guard {
    std::mutex mutex;
    bool is_aborted = false;
  };

  explicit Communicator(allsum_comm* comm) : comm_(comm) {}

  bool change_with(allsum_status (*function)(allsum_comm*, allsum_comm**)) {
    allsum_comm* next = nullptr;
    check(function(get(), &next));
    if (next == nullptr) return false;
    std::unique_ptr<allsum_comm, Destroy> other(next);
    const std::lock_guard<std::mutex> lock(guard_->mutex);
    comm_.swap(other);
    if (guard_->is_aborted) allsum_comm_abort(next);
    return true;
  }

  template <class Function, class... Arguments>
  Request post(Function function, Arguments... arguments) {
    allsum_ticket ticket = 0;
    check(function(get(), arguments..., &ticket));
    return {get(), ticket};
  }

  std::unique_ptr<Guard> guard_ = std::make_unique<Guard>();
  std::unique_ptr<allsum_comm, Destroy> comm_;
};

}  // namespace allsum
