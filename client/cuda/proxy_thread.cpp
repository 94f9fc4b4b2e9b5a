#include "client/cuda/proxy_thread.hpp"

#include <cstring>
#include <utility>

#include "client/lib/wire_choice.hpp"

namespace allsum::cuda {
namespace {

// A neighbour may exit as soon as its own GPU has finished a call. Ours gets this long to finish it too.
constexpr Seconds kGraceForExit{0.5};
// Added to the timeout, so that a neighbour that waits for the reducers fails first, with a better diagnosis.
constexpr Seconds kGraceForReducers{2};
// For a rail to find a lost node by itself, which gives the other nodes a better diagnosis than an exclusion.
constexpr Seconds kGraceForRail{0.2};

template <class Integer>
void divide_as(std::byte* slot, size_t count, int divisor) {
  using Wide = std::conditional_t<std::is_signed_v<Integer>, int64_t, uint64_t>;
  for (Integer& value : std::span(reinterpret_cast<Integer*>(slot), count)) {
    value = static_cast<Integer>(value / static_cast<Wide>(divisor));
  }
}

void divide(Dtype integer, std::byte* slot, size_t count, int divisor) {
  constexpr std::array kByDtype = {divide_as<int8_t>,   divide_as<uint8_t>, divide_as<int32_t>,
                                   divide_as<uint32_t>, divide_as<int64_t>, divide_as<uint64_t>};
  kByDtype[static_cast<size_t>(integer)](slot, count, divisor);
}

allsum_status start(allsum_comm* rail, const RailTransfer& transfer, Dtype type, void* slot,
                    allsum_ticket* ticket) {
  const auto dtype = static_cast<allsum_dtype>(type);
  const auto op = client::op_on_wire(transfer.op, transfer.wire);
  if (transfer.kind == Kind::kBroadcast) {
    return allsum_ibroadcast(rail, slot, slot, transfer.count, dtype, transfer.root_node, ticket);
  }
  if (transfer.kind == Kind::kReduce) {
    return allsum_ireduce(rail, slot, slot, transfer.count, dtype, op, transfer.root_node, ticket);
  }
  return allsum_iallreduce(rail, slot, slot, transfer.count, dtype, op, ticket);
}

GpuFailure lost(int rank, uint64_t call) {
  return GpuFailure(ALLSUM_PEER_LOST, "rank ", rank, " on this node died or left before finishing call ",
                    call)
      .blaming({rank});
}

}  // namespace

ProxyThread::ProxyThread(const Topology& topology, const Staging& staging, NodeSharedState& shared,
                         CallOutcomes& outcomes, allsum_comm* rail, World& world, Seconds timeout)
    : topology_(topology),
      staging_(staging),
      shared_(shared),
      outcomes_(outcomes),
      rail_(rail),
      world_(world),
      timeout_(timeout),
      thread_("allsum-proxy", std::bind_front(&ProxyThread::serve, this)) {}

void ProxyThread::add(const GpuCall& call, std::span<const Slice> slices) {
  const Signature signature = signature_of(call);
  const std::lock_guard lock(mutex_);
  new_ops_.reserve(new_ops_.size() + slices.size());  // a bad_alloc must not leave half a call
  new_calls_.push_back(signature);
  const uint64_t number = outcomes_.accept();
  for (const Slice& slice : slices) {
    new_ops_.push_back({number, signature, call.dtype, slice.transfer, &slice == slices.data()});
  }
  changed_.notify_one();
}

void ProxyThread::serve(const std::stop_token& stop) {
  shared_.mark_alive();
  for (bool more = true; more;) {
    try {
      more = take_new_work(stop);
      pass_on_exclusions();
      if (outcomes_.failed()) {
        drain();
      } else if (finished_ < calls_) {
        step();
      }
    } catch (const std::exception&) {
      outcomes_.fail(current_failure());
    }
  }
  shared_.mark_gone();
}

bool ProxyThread::take_new_work(const std::stop_token& stop) {
  thread_checker_.check();
  std::unique_lock lock(mutex_);
  if (finished_ == calls_) {
    // Wake up even when idle, to pass a neighbour's failure on to this rank's rail.
    changed_.wait_for(lock, stop, std::chrono::milliseconds(100), [this] { return !new_calls_.empty(); });
    backoff_.restart();
  }
  calls_ = outcomes_.accepted();
  unagreed_.insert(unagreed_.end(), new_calls_.begin(), new_calls_.end());
  ops_.insert(ops_.end(), new_ops_.begin(), new_ops_.end());
  new_calls_.clear();
  new_ops_.clear();
  return !stop.stop_requested();
}

void ProxyThread::step() {
  thread_checker_.check();
  const auto progress = [this] { return begun_ + agreed_ + finished_ + posted_ + returned_ + released_; };
  const uint64_t before = progress();
  // The GPU may already be at a call that we have not taken yet.
  begun_ = std::min(staging_.counters().begun.read(begun_), calls_);
  finished_ = std::min(outcomes_.good(), calls_);
  agree();
  if (!loss_) post();
  if (!loss_) collect();
  release();
  if (loss_) fail_once_settled();
  if (progress() != before) return backoff_.restart();

  check_for_stall();
  if (const allsum_ticket ticket = awaited_ticket()) {
    allsum_wait_for(rail_, ticket, backoff_.interval().count());
  } else {
    backoff_.sleep();
  }
}

void ProxyThread::agree() {
  while (!unagreed_.empty()) {
    if (!absent_) shared_.announce(agreed_ + 1, unagreed_.front());
    absent_ = shared_.absent_from(agreed_ + 1);
    if (absent_) return;  // wait: for the node's other ranks to make the call
    unagreed_.pop_front();
    staging_.counters().agreed.set(++agreed_);
  }
}

void ProxyThread::post() {
  staged_ = staging_.counters().staged.read(staged_);
  for (; posted_ - returned_ < ops_.size(); ++posted_) {
    if (posted_ >= staged_) return;  // wait: for the slice to reach its slot
    ProxyOp& op = ops_[posted_ - returned_];
    if (op.first) {
      op.packed = pack(op.signature, topology_.rank());
      const allsum_status status =
          allsum_iallreduce(rail_, op.packed.data(), op.packed.data(), op.packed.size(), ALLSUM_INT64,
                            ALLSUM_MAX, &op.packed_ticket);
      if (!check_rail(op, status)) return;
      last_ticket_ = op.packed_ticket;
    }
    if (op.transfer.count == 0) continue;
    if (!check_rail(op, start(rail_, op.transfer, op.dtype, staging_.slot(posted_), &op.ticket))) return;
    last_ticket_ = op.ticket;
  }
}

void ProxyThread::collect() {
  while (returned_ < posted_) {
    ProxyOp& op = ops_.front();
    if (op.first) {
      if (!has_finished(op, op.packed_ticket)) return;  // wait: for the nodes to compare the call
      check_agreement(op.packed, op.call);
      op.first = false;
    }
    if (op.ticket && !has_finished(op, op.ticket)) return;  // wait: for the reducers' result
    const RailTransfer& transfer = op.transfer;
    if (transfer.divisor > 1) divide(op.dtype, staging_.slot(returned_), transfer.count, transfer.divisor);
    ops_.pop_front();
    shared_.set_returned(++returned_);
  }
}

// Releases a slice only when all local ranks have it back, or a GPU would spin in NCCL's all-gather.
void ProxyThread::release() {
  uint64_t ready = returned_;
  ready = std::min(ready, shared_.returned_to_all());  // wait: for the neighbours' shards
  if (ready > released_) staging_.counters().released.set(released_ = ready);
}

allsum_ticket ProxyThread::awaited_ticket() const {
  if (returned_ == posted_ || loss_) return 0;
  return ops_.front().first ? ops_.front().packed_ticket : ops_.front().ticket;
}

bool ProxyThread::has_finished(const ProxyOp& op, allsum_ticket ticket) {
  const allsum_status status = allsum_test(rail_, ticket);
  return status != ALLSUM_IN_PROGRESS && check_rail(op, status);
}

// False if another node is lost. Any other failure is thrown.
bool ProxyThread::check_rail(const ProxyOp& op, allsum_status status) {
  if (status == ALLSUM_OK) return true;
  // After a neighbour's death the other nodes give this one up, which it may hear first. Report the real
  // cause.
  if (const auto rank = shared_.lost_before(op.call)) throw lost(*rank, op.call);
  const Error error = Error::of();
  const std::string prefix = cat("call ", op.call, ", ", describe(op.signature), ", failed between nodes: ");
  GpuFailure failure(error, prefix.c_str(), topology_.rail());
  if (status == ALLSUM_INVALID_ARGUMENT) failure.status = ALLSUM_SYSTEM_ERROR;
  // The rail numbers its own calls, of which there are several for each of the user's.
  failure.call = error.call() ? op.call : 0;
  if (status != ALLSUM_PEER_LOST || failure.ranks[topology_.rank()]) throw GpuFailure(failure);
  failure.spares_node = true;
  loss_ = failure;
  doomed_call_ = op.call;
  return false;
}

// A rail fails only once it has settled, so no node that goes on has finished this call if it is an
// all-reduce. One may have finished the call before, which our failure would spoil for a slower neighbour.
void ProxyThread::fail_once_settled() {
  if (shared_.finished_by_all() + 1 < doomed_call_) return;  // wait: for the neighbours' earlier call
  outcomes_.fail(*loss_);
}

void ProxyThread::pass_on_exclusions() {
  const uint64_t exclusions = shared_.exclusions();
  if (std::exchange(exclusions_, exclusions) == exclusions) return;
  for (int node = 0; node < topology_.nodes(); ++node) {
    if (shared_.is_excluded(node)) exclude_from_rail(node);
  }
}

void ProxyThread::exclude_from_rail(int node) {
  if (node != topology_.node()) allsum_comm_exclude(rail_, &node, 1);
}

void ProxyThread::check_for_stall() {
  const Seconds waited = backoff_.waited();
  const uint64_t call = finished_ + 1;
  if (waited < kGraceForExit || call > calls_) return;
  if (const auto rank = shared_.lost_before(call)) throw lost(*rank, call);
  // No timeout applies while the stream runs the program's own work, and liballsum times the rail's calls.
  if (begun_ < call || awaited_ticket()) return;
  const bool not_made = absent_ && agreed_ < call;
  if (waited < timeout_ + (not_made ? Seconds(0) : kGraceForReducers)) return;
  const std::string limit = format_seconds(timeout_);
  if (not_made)
    throw GpuFailure(ALLSUM_TIMED_OUT, "rank ", *absent_, " did not make call ", call, " within ", limit)
        .blaming({*absent_}, call);
  throw GpuFailure(ALLSUM_TIMED_OUT, "call ", call, " made no progress on the GPUs of this node for ", limit)
      .blaming({}, call);
}

// A node that may go on stays in its rails, since other nodes may lack results that only it holds. A lost
// node's rank on this rail may be alive but idle or hung, so it is excluded. That decides nothing: the world
// does.
void ProxyThread::let_go_of_rail() {
  const GpuFailure& failure = outcomes_.failure();
  if (!draining_) draining_.emplace();
  if (!failure.spares_node || world_.is_aborted()) {
    if (std::exchange(has_aborted_, true)) return;
    allsum_comm_abort(rail_);
    world_.abort(failure.status == ALLSUM_PEER_LOST ? given_up(topology_.rank(), failure.what()) : failure);
  } else if (draining_->waited() > kGraceForRail && !std::exchange(has_excluded_lost_nodes_, true)) {
    for (int rank = 0; rank < topology_.world_size(); ++rank) {
      if (failure.ranks[rank]) exclude_from_rail(topology_.position_of(rank).host);
    }
  }
}

// After a failure, releases the streams. A missing result is filled with one bits, a NaN in every
// floating-point type, so that a program that checks nothing does not take its own gradients for the sum.
void ProxyThread::drain() {
  thread_checker_.check();
  let_go_of_rail();
  // The slots are the rail's until its calls have ended.
  if (last_ticket_ && allsum_wait_for(rail_, last_ticket_, 0.01) == ALLSUM_IN_PROGRESS) return;
  const ProgressCounters& counters = staging_.counters();
  const uint64_t slices = returned_ + ops_.size();
  counters.agreed.set(calls_);
  staged_ = counters.staged.read(staged_);
  if (release_all_) released_ = slices;
  for (; released_ < std::min(staged_, slices); ++released_, backoff_.restart()) {
    std::memset(staging_.slot(released_), 0xff, staging_.slice_bytes());
  }
  counters.released.set(released_);
  finished_ = std::min(counters.finished.read(finished_), calls_);
  // A faulted GPU never finishes, so poll slowly after the first second.
  std::this_thread::sleep_for(backoff_.waited() < Seconds(1) ? backoff_.interval() : Seconds(0.01));
}

}  // namespace allsum::cuda
