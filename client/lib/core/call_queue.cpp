#include "client/lib/core/call_queue.hpp"

#include <algorithm>

namespace allsum::client {

using proto::Status;

// The shortest that Linux's TCP has.
constexpr Duration kRetransmissionTimeout = std::chrono::milliseconds(200);

CallQueue::CallQueue(const CoreSettings& settings, Wakers wakers)
    : settings_(settings),
      wakers_(std::move(wakers)),
      replay_buffer_(settings),
      resizes_{{.chunk_bytes = static_cast<uint32_t>(settings.chunk_bytes)}},
      slots_(1),
      tasks_(settings.io_threads) {}

uint64_t CallQueue::post(proto::Call call, const void* in, void* out) {
  std::unique_lock lock(mutex_);
  if (has_failed()) return 0;
  call.number = posted_calls_ + 1;
  enqueue(std::move(lock), call, in, out);
  return call.number;
}

Status CallQueue::run_setup(const proto::Call& call, const void* in, void* out) {
  is_setting_up_ = true;
  enqueue(std::unique_lock(mutex_), call, in, out);
  wait_until([this] { return !is_setting_up_; }, std::nullopt);
  return is_setting_up_ ? failure().status : Status::kOk;
}

void CallQueue::enqueue(std::unique_lock<std::mutex> lock, const proto::Call& call, const void* in,
                        void* out) {
  if (cut_ == kNoChunk) append(call, in, out, Purpose::kUsers);  // otherwise it only waits to be failed
  posted_calls_ = call.number;
  const bool is_held = hold_from_ != kNoChunk;
  const Threads threads = dispatch();
  lock.unlock();
  if (is_held) wakers_.control();
  wake(threads);
}

void CallQueue::append(const proto::Call& call, const void* in, void* out, Purpose purpose) {
  const proto::CallLayout layout = layout_of(call);
  calls_.push_back({call, layout, static_cast<const std::byte*>(in), static_cast<std::byte*>(out), posted_,
                    posted_ + layout.chunks(), call.format().bytes_for(layout.elements()), purpose});
  calls_bytes_ += calls_.back().bytes;
  posted_ += layout.chunks();
}

void CallQueue::begin_sum(std::vector<uint64_t> words) {
  std::unique_lock lock(mutex_);
  sum_.resize(words.size());
  addends_ = std::move(words);
  const Threads threads = dispatch();
  lock.unlock();
  wakers_.control();
  wake(threads);
}

std::optional<std::vector<uint64_t>> CallQueue::take_sum() {
  const std::lock_guard lock(mutex_);
  return has_sum_.exchange(false) ? std::optional(std::exchange(sum_, {})) : std::nullopt;
}

void CallQueue::wait_for_sum(Duration limit) const {
  wait_even_if_failed([this] { return has_sum_.load(); }, limit);
}

void CallQueue::drop_calls() {
  calls_.clear();
  calls_bytes_ = 0;
  posted_ = cut_;
}

// The roll call or the sum, if it is due. Either is then the only call.
void CallQueue::append_own_call() {
  if (stage_ == Stage::kFetching && first_missing_ >= cut_) {
    drop_calls();
    append({.kind = proto::Kind::kBarrier}, nullptr, nullptr, Purpose::kRollCall);
    stage_ = Stage::kRollCall;
  } else if (stage_ == Stage::kWhole && calls_.empty() && !addends_.empty()) {
    append({.count = addends_.size(), .dtype = proto::Dtype::kUint64}, addends_.data(), sum_.data(),
           Purpose::kSum);
  } else {
    return;
  }
  dispatching_call_ = 0;
}

const proto::View::Resize& CallQueue::resize_of(const proto::Call& call) const {
  return *(std::ranges::upper_bound(resizes_, call.number, {}, &proto::View::Resize::from_call) - 1);
}

proto::CallLayout CallQueue::layout_of(const proto::Call& call) const {
  const proto::View::Resize& resize = resize_of(call);
  return {carries_markers_ && call.number != 0 ? proto::Call{.root = call.root} : call, settings_.world_size,
          resize.shares, resize.chunk_bytes};
}

// Rank 0 had sent nothing of these calls, so no rank has an answer that goes by their old numbers.
void CallQueue::resize_chunks(const proto::View::Resize& resize) {
  resizes_.push_back(resize);
  if (!calls_.empty()) posted_ = calls_.front().first_chunk;
  for (PostedCall& posted : calls_) {
    if (posted_ >= first_missing_) posted.layout = layout_of(posted.call);
    posted.first_chunk = posted_;
    posted.end_chunk = posted_ += posted.layout.chunks();
  }
}

void CallQueue::exchange(size_t io_thread, std::span<const Answer> answers, std::vector<ChunkTask>& tasks,
                         Time now) {
  std::unique_lock lock(mutex_);
  bool any_finished = false;
  bool needs_control = false;
  Threads threads;
  if (!answers.empty()) {
    take_answers(answers, now);
    any_finished = finish_calls();
    needs_control = first_missing_ == fault_chunk_ || (any_finished && cut_ != kNoChunk);
    pacer_.measure(
        static_cast<uint64_t>(mean_chunk_bytes() * static_cast<double>(posted_ - first_unanswered_)), now);
    publish_allowance();
    threads = dispatch().reset(io_thread);
  }
  tasks.swap(tasks_[io_thread]);
  lock.unlock();
  wake(threads);
  if (needs_control) wakers_.control();
  if (!any_finished) return;
  notify();
  wakers_.settled();
}

void CallQueue::take_answers(std::span<const Answer> answers, Time now) {
  const bool samples = settings_.rank == 0 && dealer_ && sampling_since_ == dealer_->balance_since();
  for (const auto& [chunk, sent_at] : answers) {
    Slot& answered = slot(chunk);
    answered.held = chunk;
    answered.answered = true;
    // Behind a late rank, no later chunks would have overtaken this one.
    if (now - sent_at > kRetransmissionTimeout && dealer_ && pace_ > chunk + dealer_->least_lead())
      pacer_.on_timeout(now);
    if (answered.sets_the_pace) pace_ = std::max(pace_, chunk);
    pacer_.on_answered(answered.bytes);
    meter_.on_answered(answered.metered, answered.reducer, answered.call_end, sent_at, now);
    if (samples) sampler_.on_answered(answered.reducer, sent_at, answered.call_end, now);
  }
  for (; first_unanswered_ < next_to_send_ && slot(first_unanswered_).answered; ++first_unanswered_) {
    if (samples) sampler_.on_passed(slot(first_unanswered_).reducer, slot(first_unanswered_).bytes);
  }
  while (slot(first_missing_).held == first_missing_) ++first_missing_;
  if (samples) {
    sampler_.end_batch(first_unanswered_, now);
  } else if (dealer_ && sampling_since_ != dealer_->balance_since() &&
             first_unanswered_ >= dealer_->balance_since()) {
    fit_to_schedule();
  }
}

void CallQueue::fit_to_schedule() {
  sampling_since_ = dealer_->balance_since();
  sampler_.restart(pool_slots_, dealer_->schedule().width(), round_trip_);
  const proto::Schedule& schedule = dealer_->schedule();
  pacer_.set_path({schedule.lanes(), chunk_bytes(), round_trip_,
                   static_cast<double>(settings_.world_size) / static_cast<double>(schedule.width())});
  publish_allowance();
}

void CallQueue::publish_allowance() {
  lane_batch_.store(pacer_.allowance().batch, std::memory_order_relaxed);
  lane_in_flight_.store(pacer_.allowance().in_flight, std::memory_order_relaxed);
}

bool CallQueue::finish_calls() {
  const size_t before = calls_.size();
  for (; !calls_.empty() && calls_.front().end_chunk <= first_missing_; calls_.pop_front()) {
    calls_bytes_ -= calls_.front().bytes;
    const Purpose purpose = calls_.front().purpose;
    if (purpose == Purpose::kUsers) {
      finished_calls_ = calls_.front().call.number;
      is_setting_up_ = false;
    } else if (purpose == Purpose::kRollCall) {
      stage_ = Stage::kWhole;
    } else {
      addends_.clear();
      has_sum_ = true;
    }
  }
  return calls_.size() != before;
}

// Of the calls that have not finished; at least 1.
double CallQueue::mean_chunk_bytes() const {
  if (calls_.empty()) return 1;
  return 1 + static_cast<double>(calls_bytes_) / static_cast<double>(posted_ - calls_.front().first_chunk);
}

CallQueue::Threads CallQueue::dispatch() {
  Threads threads;
  if (!dealer_) return threads;
  append_own_call();
  if (settings_.rank == 0 && !calls_.empty()) {
    const auto lead = static_cast<uint64_t>(static_cast<double>(pacer_.lead()) / mean_chunk_bytes());
    // A lead that suits a call from before the chunks grew would last far too long in the next.
    const size_t growth = std::max<size_t>(1, chunk_bytes() / resize_of(calls_.front().call).chunk_bytes);
    dealer_->want_lead(std::min(lead, posted_ - first_unanswered_) / growth, next_to_send_);
  }
  const uint64_t first = next_to_send_;
  // Lanes with small shares would run ahead, take the link from the others, and leave those to finish alone.
  const auto reach = static_cast<uint64_t>(2 * static_cast<double>(pacer_.in_flight()) / mean_chunk_bytes());
  const uint64_t end =
      std::min({posted_, hold_from_, stage_ == Stage::kFetching ? cut_ : kNoChunk,
                std::max(pace_, first_unanswered_) + std::max<uint64_t>(reach, dealer_->least_lead())});
  for (; next_to_send_ < end && dealer_->may_deal(next_to_send_, first_unanswered_); ++next_to_send_) {
    ChunkTask task = task_for(next_to_send_);
    task.lane = dealer_->schedule().lane_of(next_to_send_);
    if (settings_.rank == 0 && next_to_send_ == first)
      task.announcement = dealer_->announce(next_to_send_, first_unanswered_);
    Slot& dealt = slot(next_to_send_);
    dealt = {dealt.held, task.replay ? 0 : calls_[dispatching_call_ - calls_.front().call.number].end_chunk,
             task.header.bytes, task.lane.reducer, dealer_->schedule().has_large_share(next_to_send_)};
    const proto::Call& call = task.header.call;
    // The library's own calls have the number 0.
    if (call.number != 0)
      dealt.metered = {static_cast<uint32_t>(task.count * size_of(call.dtype)),
                       static_cast<uint8_t>(call.kind == proto::Kind::kAllReduce ? 2 : 1)};

    const size_t thread = thread_of(task.lane);
    if (tasks_[thread].empty()) threads.set(thread);
    tasks_[thread].push_back(task);
  }
  return threads;
}

void CallQueue::wake(const Threads& threads) const {
  for (size_t thread = 0; thread < settings_.io_threads; ++thread) {
    if (threads[thread]) wakers_.io(thread);
  }
}

ChunkTask CallQueue::task_for(uint64_t chunk) {
  if (chunk < first_missing_ || slot(chunk).held == chunk) {
    return {.header = replay_buffer_.header(chunk), .input = replay_buffer_.payload(chunk), .replay = true};
  }

  const uint64_t first_call = calls_.front().call.number;
  dispatching_call_ = std::max(dispatching_call_, first_call);
  while (calls_[dispatching_call_ - first_call].end_chunk <= chunk) ++dispatching_call_;
  const PostedCall& posted = calls_[dispatching_call_ - first_call];
  calls_begun_ = std::max(calls_begun_, posted.call.number);
  begun_until_ = std::max(begun_until_, posted.end_chunk);
  const proto::CallLayout::Extent extent = posted.layout.extent(chunk - posted.first_chunk);

  ChunkTask task{{.chunk = chunk,
                  .call = posted.call,
                  .bytes = static_cast<uint32_t>(posted.call.format().bytes_for(extent.count))},
                 extent.count};
  proto::Call& call = task.header.call;
  call.root = extent.root;
  // A result from a narrow wire is not borrowed, since encoding it again need not give the same bits.
  const bool is_lossless = call.format().is_exact() || !proto::receives(call, settings_.rank);
  task.may_borrow = chunk + slots_.size() < posted.end_chunk && is_lossless;
  if (proto::contributes(call, settings_.rank)) {
    task.header.form = proto::Form::kInput;
    task.input = posted.in + extent.input_byte(call);
  }
  if (proto::has_output(call, settings_.rank)) task.output = posted.out + extent.output_byte(call);
  return task;
}

void CallQueue::note_fault(uint64_t chunk, proto::Failure fault) {
  std::unique_lock lock(mutex_);
  // Only the earliest fault counts. After a mismatch the ranks number their chunks differently, so later
  // faults would mislead.
  if (chunk >= fault_chunk_) return;
  fault_chunk_ = chunk;
  fault_ = std::move(fault);
  lock.unlock();
  wakers_.control();
}

bool CallQueue::on_announcement(uint64_t from, std::span<const std::byte> payload) {
  const std::lock_guard lock(mutex_);
  return settings_.rank == 0 || !dealer_ || dealer_->on_announcement(from, payload, next_to_send_);
}

CallQueue::Progress CallQueue::progress() const {
  const std::lock_guard lock(mutex_);
  // After a cut the user's calls no longer show which rank is behind.
  Progress progress{first_unanswered_, first_missing_, next_to_send_,
                    cut_ == kNoChunk ? posted_calls_.load() : posted_, next_to_send_ < posted_};
  progress.is_whole = stage_ == Stage::kWhole;
  progress.wants_sum = !addends_.empty();
  if (!calls_.empty()) progress.oldest_call = calls_.front().call;
  progress.calls_begun = calls_begun_;
  progress.awaited_reducer = slots_[first_unanswered_ % slots_.size()].reducer;
  if (first_missing_ >= fault_chunk_) progress.fault = fault_;
  return progress;
}

uint64_t CallQueue::first_unanswered_by(size_t reducer) const {
  const std::lock_guard lock(mutex_);
  for (uint64_t chunk = first_unanswered_; dealer_ && chunk < next_to_send_; ++chunk) {
    const Slot& dealt = slots_[chunk % slots_.size()];
    if (dealt.reducer == reducer && !dealt.answered) return chunk;
  }
  return kNoChunk;
}

CallMeter::Reading CallQueue::take_reading() {
  const std::lock_guard lock(mutex_);
  return meter_.take();
}

void CallQueue::set_balance(const Balance& balance) {
  const std::lock_guard lock(mutex_);
  balance_ = balance;
  if (dealer_) dealer_->want_balance(balance);
}

bool CallQueue::has_latest_balance() const {
  const std::lock_guard lock(mutex_);
  return dealer_ && dealer_->has_wanted_balance();
}

std::optional<RateSample> CallQueue::take_sample() {
  const std::lock_guard lock(mutex_);
  if (!dealer_ || carries_markers_ || !dealer_->has_wanted_balance() ||
      sampling_since_ != dealer_->balance_since())
    return std::nullopt;
  return sampler_.take();
}

size_t CallQueue::needed_window_bytes() const {
  const std::lock_guard lock(mutex_);
  return pacer_.needed_window();
}

void CallQueue::hold_later_calls(bool hold) {
  control_thread_.check();
  std::unique_lock lock(mutex_);
  if (hold == (hold_from_ != kNoChunk)) return;
  hold_from_ = hold ? begun_until_ : kNoChunk;
  const Threads threads = dispatch();
  lock.unlock();
  wake(threads);
}

bool CallQueue::can_resume_from(uint64_t first_chunk) const {
  const std::lock_guard lock(mutex_);
  if (first_chunk > first_missing_) return false;
  for (uint64_t chunk = first_chunk; chunk < first_missing_; ++chunk) {
    if (slots_[chunk % slots_.size()].held != chunk) return false;
  }
  return true;
}

// Some survivor holds each result before the cut and passes it on, but only if all ranks receive it or its
// sender has survived.
uint64_t CallQueue::reach(const proto::Ranks& departed) const {
  const std::lock_guard lock(mutex_);
  // A rank that missed the last cut may still hold a user's chunk by the roll call's number.
  const uint64_t bound = first_missing_ <= cut_ ? cut_ : kNoChunk;
  if (departed.empty() || carries_markers_) return bound;
  const uint64_t end = std::min(bound, first_missing_ + slots_.size());
  for (const PostedCall& posted : calls_) {
    if (posted.first_chunk >= end) break;
    proto::Call call = posted.call;
    if (call.kind == proto::Kind::kAllReduce || call.count == 0) continue;
    for (uint64_t chunk = std::max(first_missing_, posted.first_chunk);
         chunk < std::min(end, posted.end_chunk); ++chunk) {
      call.root = posted.layout.extent(chunk - posted.first_chunk).root;
      if (slots_[chunk % slots_.size()].held != chunk && proto::receives(call, settings_.rank) &&
          (reduces(call.kind) || departed.contains(call.root)))
        return chunk;
    }
  }
  return bound;
}

void CallQueue::cut(uint64_t chunk) {
  const std::lock_guard lock(mutex_);
  cut_ = chunk;
  stage_ = Stage::kFetching;
  first_missing_ = std::min(first_missing_, chunk);
  for (Slot& each : slots_) {
    if (each.held >= chunk) each.held = kNoChunk;
  }
  if (first_missing_ == chunk) drop_calls();
}

void CallQueue::resume(uint64_t first_chunk, const Path& path) {
  control_thread_.check();
  // While the queue is halted and its lanes are drained, no other thread uses the slots or the ReplayBuffer.
  std::vector<Slot> slots(path.window);
  std::vector<uint64_t> held;
  for (const Slot& each : slots_) {
    if (each.held == kNoChunk || each.held < first_chunk) continue;
    slots[each.held % slots.size()].held = each.held;
    held.push_back(each.held);
  }
  replay_buffer_.prepare_replay(held, path.window);

  std::unique_lock lock(mutex_);
  slots_.swap(slots);
  first_unanswered_ = next_to_send_ = pace_ = first_chunk;
  dispatching_call_ = 0;
  hold_from_ = kNoChunk;
  has_been_cut_ = cut_ != kNoChunk;
  dealer_.emplace(path.pool, path.worker_hosts, chunk_bytes(), path.window);
  dealer_->want_balance(balance_);
  round_trip_ = path.round_trip;
  pool_slots_ = path.slots;
  fit_to_schedule();
  const Threads threads = dispatch();
  lock.unlock();
  wake(threads);
  if (has_been_cut_) wakers_.settled();
}

void CallQueue::halt(const proto::View& next) {
  const std::lock_guard lock(mutex_);
  epoch_ = next.epoch();
  if (next.resize.count == 1) first_shares_ = next.resize.shares;
  if (next.resize > resizes_.back()) resize_chunks(next.resize);
  if (dealer_) announcement_ = std::move(*dealer_).take_announcement();
  dealer_.reset();
  for (std::vector<ChunkTask>& tasks : tasks_) tasks.clear();
}

void CallQueue::fail(proto::Failure failure) {
  control_thread_.check();
  std::unique_lock lock(mutex_);
  set_failure(std::move(failure));
  lock.unlock();
  notify();
  wakers_.settled();
}

}  // namespace allsum::client
