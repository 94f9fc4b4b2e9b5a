#include "client/cuda/pump.hpp"

#include <cstring>

#include "common/net/thread.hpp"

namespace allsum::cuda {
namespace {

// A neighbour may exit the moment its own GPU has finished a call, which is no loss to us.
constexpr Seconds kGraceForExit{0.5};
// The reducers know more about a stall, so a neighbour who is waiting for them gets to speak first.
constexpr Seconds kGraceForReducers{2};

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

allsum_status start(allsum_comm* rail, const Transfer& transfer, Dtype type, void* slot,
                    allsum_ticket* ticket) {
  const auto dtype = static_cast<allsum_dtype>(type);
  const auto op = static_cast<allsum_op>(transfer.op);
  if (transfer.kind == Kind::kBroadcast) {
    return allsum_ibroadcast(rail, slot, slot, transfer.count, dtype, transfer.root_node, ticket);
  }
  if (transfer.kind == Kind::kReduce) {
    return allsum_ireduce(rail, slot, slot, transfer.count, dtype, op, transfer.root_node, ticket);
  }
  return allsum_iallreduce(rail, slot, slot, transfer.count, dtype, op, ticket);
}

Failure lost(int rank, uint64_t call) {
  return Failure(ALLSUM_PEER_LOST, "rank ", rank, " on this node died or left before finishing call ", call);
}

}  // namespace

Pump::Pump(const Topology& topology, const Staging& staging, Board& board, Ledger& ledger, allsum_comm* rail,
           Seconds timeout)
    : topology_(topology),
      staging_(staging),
      board_(board),
      ledger_(ledger),
      rail_(rail),
      timeout_(timeout),
      thread_(net::start_thread("allsum-pump", [this] { serve(); })) {}

Pump::~Pump() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Pump::add(const Call& call, std::span<const Slice> slices) {
  const Signature signature = signature_of(call);
  const std::lock_guard lock(mutex_);
  new_errands_.reserve(new_errands_.size() + slices.size());  // so that the call is added whole or not at all
  new_calls_.push_back(signature);
  const uint64_t number = ledger_.accept();
  for (const Slice& slice : slices) {
    new_errands_.push_back({number, signature, call.dtype, slice.transfer, &slice == slices.data()});
  }
  changed_.notify_one();
}

void Pump::serve() {
  board_.take_seat();
  for (bool more = true; more;) {
    try {
      more = take_new_work();
      if (ledger_.failed()) {
        drain();
      } else if (finished_ < calls_) {
        step();
      }
    } catch (const std::exception&) {
      ledger_.fail(current_failure());
    }
  }
  board_.leave_seat();
}

bool Pump::take_new_work() {
  std::unique_lock lock(mutex_);
  if (finished_ == calls_) {
    // An idle rank still has to pass a neighbour's failure on to its rail.
    changed_.wait_for(lock, std::chrono::milliseconds(100),
                      [this] { return stopping_ || !new_calls_.empty(); });
    patience_.restart();
  }
  calls_ = ledger_.accepted();
  unagreed_.insert(unagreed_.end(), new_calls_.begin(), new_calls_.end());
  errands_.insert(errands_.end(), new_errands_.begin(), new_errands_.end());
  new_calls_.clear();
  new_errands_.clear();
  return !stopping_;
}

void Pump::step() {
  const auto progress = [this] { return begun_ + agreed_ + finished_ + posted_ + returned_ + released_; };
  const uint64_t before = progress();
  // The GPU may already be at a call that we have not taken yet.
  begun_ = std::min(staging_.counters().begun.read(begun_), calls_);
  finished_ = std::min(ledger_.good(), calls_);
  agree();
  post();
  collect();
  release();
  if (progress() != before) return patience_.restart();

  check_for_stall();
  if (const allsum_ticket ticket = awaited_ticket()) {
    allsum_wait_for(rail_, ticket, patience_.nap_length().count());
  } else {
    patience_.nap();
  }
}

void Pump::agree() {
  while (!unagreed_.empty()) {
    if (!absent_) board_.announce(agreed_ + 1, unagreed_.front());
    absent_ = board_.absent_from(agreed_ + 1);
    if (absent_) return;  // wait: for the node's other ranks to make the call
    unagreed_.pop_front();
    staging_.counters().agreed.set(++agreed_);
  }
}

void Pump::post() {
  staged_ = staging_.counters().staged.read(staged_);
  for (; posted_ - returned_ < errands_.size(); ++posted_) {
    if (posted_ >= staged_) return;  // wait: for the slice to reach its slot
    Errand& errand = errands_[posted_ - returned_];
    if (errand.first) {
      errand.claim = claim_of(errand.signature, topology_.rank());
      check_rail(errand,
                 allsum_iallreduce(rail_, errand.claim.data(), errand.claim.data(), errand.claim.size(),
                                   ALLSUM_INT64, ALLSUM_MAX, &errand.claim_ticket));
    }
    if (errand.transfer.count == 0) continue;
    check_rail(errand, start(rail_, errand.transfer, errand.dtype, staging_.slot(posted_), &errand.ticket));
  }
}

void Pump::collect() {
  while (returned_ < posted_) {
    Errand& errand = errands_.front();
    if (errand.first) {
      if (!has_finished(errand, errand.claim_ticket)) return;  // wait: for the nodes to compare the call
      if (const std::string difference = disagreement_in(errand.claim); !difference.empty()) {
        throw Failure(ALLSUM_MISMATCH, "ranks disagree on call ", errand.call, ": ", difference);
      }
      errand.first = false;
    }
    if (errand.ticket && !has_finished(errand, errand.ticket)) return;  // wait: for the reducers' result
    const Transfer& transfer = errand.transfer;
    if (transfer.divisor > 1)
      divide(errand.dtype, staging_.slot(returned_), transfer.count, transfer.divisor);
    errands_.pop_front();
    board_.set_returned(++returned_);
  }
}

// A GPU that went on alone would spin in NCCL's kernel while its neighbour waits for the network.
void Pump::release() {
  uint64_t ready = returned_;
  ready = std::min(ready, board_.returned_to_all());  // wait: for the node's other ranks to have their shards
  if (ready > released_) staging_.counters().released.set(released_ = ready);
}

allsum_ticket Pump::awaited_ticket() const {
  if (returned_ == posted_) return 0;
  return errands_.front().first ? errands_.front().claim_ticket : errands_.front().ticket;
}

bool Pump::has_finished(const Errand& errand, allsum_ticket ticket) {
  const allsum_status status = allsum_test(rail_, ticket);
  if (status != ALLSUM_IN_PROGRESS) check_rail(errand, status);
  return status == ALLSUM_OK;
}

void Pump::check_rail(const Errand& errand, allsum_status status) {
  if (status == ALLSUM_OK) return;
  // When our neighbour dies, the other nodes abort, and that news may come first.
  if (const auto rank = board_.lost_before(errand.call)) throw lost(*rank, errand.call);
  throw Failure(status == ALLSUM_INVALID_ARGUMENT ? ALLSUM_SYSTEM_ERROR : status, "call ", errand.call, ", ",
                describe(errand.signature),
                ", failed between nodes: ", topology_.with_world_ranks(allsum_last_error()));
}

void Pump::check_for_stall() {
  const Seconds waited = patience_.waited();
  const uint64_t call = finished_ + 1;
  if (waited < kGraceForExit || call > calls_) return;
  if (const auto rank = board_.lost_before(call)) throw lost(*rank, call);
  // The program's own work in the stream is not ours to time, and liballsum times its calls.
  if (begun_ < call || awaited_ticket()) return;
  const bool unmade = absent_ && agreed_ < call;
  if (waited < timeout_ + (unmade ? Seconds(0) : kGraceForReducers)) return;
  const std::string limit = format_seconds(timeout_);
  if (unmade)
    throw Failure(ALLSUM_TIMED_OUT, "rank ", *absent_, " did not make call ", call, " within ", limit);
  throw Failure(ALLSUM_TIMED_OUT, "call ", call, " made no progress on the GPUs of this node for ", limit);
}

// Lets the streams run through. A result that never came is replaced by all one bits, a NaN in every
// floating-point type, so that a program that checks nothing does not train on its own gradients as the sum.
void Pump::drain() {
  if (rail_ && !draining_) allsum_comm_abort(rail_);
  draining_ = true;
  const Counters& counters = staging_.counters();
  const uint64_t slices = returned_ + errands_.size();
  counters.agreed.set(calls_);
  staged_ = counters.staged.read(staged_);
  if (blind_) released_ = slices;
  for (; released_ < std::min(staged_, slices); ++released_, patience_.restart()) {
    std::memset(staging_.slot(released_), 0xff, staging_.slice_bytes());
  }
  counters.released.set(released_);
  finished_ = std::min(counters.finished.read(finished_), calls_);
  // A GPU that has failed never finishes.
  std::this_thread::sleep_for(patience_.waited() < Seconds(1) ? patience_.nap_length() : Seconds(0.01));
}

}  // namespace allsum::cuda
