#include "tests/nccl/driver/algorithms.hpp"

#include <algorithm>

#include "tests/support/copy_bytes.hpp"

namespace allsum::driver {
namespace {

constexpr size_t kSlots = 4;
constexpr size_t kSlotBytes = kRingBufferBytes / kSlots;
constexpr size_t kSlicesInChunk = 2;

uint32_t value_at(size_t rank, size_t position) {
  return (static_cast<uint32_t>(position + 1) * 2654435761U * static_cast<uint32_t>(2 * rank + 1) >> 16) + 1;
}

std::span<std::byte> slot(Comm& comm, size_t number) {
  return comm.memory().subspan(number % kSlots * kSlotBytes, kSlotBytes);
}

// The part of `whole` that starts at `offset`, which may be short or empty.
template <class T>
std::span<T> clipped(std::span<T> whole, size_t offset, size_t count) {
  whole = whole.subspan(std::min(offset, whole.size()));
  return whole.first(std::min(count, whole.size()));
}

class RingProxy {
 public:
  RingProxy(Neighbours& ring, size_t messages) : out_(*ring.next), in_(*ring.previous), messages_(messages) {}

  void receive_into(std::span<float> values, bool add) {
    wait_for("a message", [&] { return progress(), !arrived_.empty(); });
    expect(arrived_.front() == values.size_bytes(), "the size that was sent");
    const auto* theirs = reinterpret_cast<const float*>(slot(in_, consumed_).data());
    if (add) {
      std::transform(values.begin(), values.end(), theirs, values.begin(), std::plus());
    } else {
      std::copy_n(theirs, values.size(), values.begin());
    }
    arrived_.pop_front();
    ++consumed_;
  }

  void send(std::span<const float> values) {
    wait_for("a free slot", [&] { return progress(), out_.in_flight() < kSlots; });
    const auto data = slot(out_, sent_++).first(values.size_bytes());
    copy_bytes(std::as_bytes(values), data.data());
    out_.post(data);
  }

  void finish() {
    while (out_.in_flight() != 0) out_.wait();
  }

 private:
  void progress() {
    for (; posted_ < std::min(messages_, consumed_ + kSlots); ++posted_) in_.post(slot(in_, posted_));
    if (const auto bytes = in_.test()) arrived_.push_back(*bytes);
    out_.test();
  }

  Comm& out_;
  Comm& in_;
  size_t messages_;
  size_t sent_ = 0;
  size_t posted_ = 0;
  size_t consumed_ = 0;
  std::deque<size_t> arrived_;
};

}  // namespace

std::vector<float> make_values(size_t rank, size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(value_at(rank, i));
  return values;
}

void expect_sums(std::span<const float> sums, size_t ranks) {
  for (size_t i = 0; i < sums.size(); ++i) {
    uint32_t sum = 0;
    for (size_t rank = 0; rank < ranks; ++rank) sum += value_at(rank, i);
    if (sums[i] != static_cast<float>(sum)) expect(false, "the exact sum");
  }
}

void ring_allreduce(Neighbours& ring, const FileBootstrap& world, std::span<float> values) {
  const size_t n = world.size();
  const size_t last_step = 2 * (n - 1);
  const size_t loop_count = n * kSlicesInChunk * kSlotBytes / sizeof(float);
  const size_t loops = (values.size() + loop_count - 1) / loop_count;
  RingProxy proxy(ring, loops * last_step * kSlicesInChunk);
  for (size_t loop = 0; loop < loops; ++loop) {
    const auto part = clipped(values, loop * loop_count, loop_count);
    const size_t slice_count = (part.size() + n * kSlicesInChunk - 1) / (n * kSlicesInChunk);
    for (size_t step = 0; step <= last_step; ++step) {
      const size_t chunk = (world.rank() + 2 * n - step) % n;
      for (size_t slice = 0; slice < kSlicesInChunk; ++slice) {
        const auto piece = clipped(part, (chunk * kSlicesInChunk + slice) * slice_count, slice_count);
        if (step > 0) proxy.receive_into(piece, step < n);
        if (step < last_step) proxy.send(piece);
      }
    }
  }
  proxy.finish();
}

void Chain::allreduce(std::span<std::byte> values, proto::Dtype dtype, proto::Op op) {
  const size_t slots = ChainShape::kSteps * shape.queues;
  const size_t calls = (values.size() + shape.call_bytes - 1) / shape.call_bytes;
  const auto part = [&](size_t call) { return clipped(values, call * shape.call_bytes, shape.call_bytes); };
  const auto in = [&](size_t call) { return &memory()[call % slots * shape.call_bytes]; };
  const auto out = [&](size_t call) { return in(call) + slots * shape.call_bytes; };

  size_t posted = 0;
  std::vector<size_t> finished(shape.queues);
  wait_for("the all-reduce to finish", [&] {
    bool drained = true;
    for (size_t queue = 0; queue < shape.queues; ++queue) {
      while (test(queue)) {
        const size_t call = finished[queue]++ * shape.queues + queue;
        std::copy_n(out(call), part(call).size(), part(call).begin());
      }
      drained = drained && in_flight(queue) == 0;
    }
    if (drained && posted == calls) return true;
    for (; posted < calls && in_flight(posted % shape.queues) < ChainShape::kSteps; ++posted) {
      copy_bytes(part(posted), in(posted));
      post_allreduce(posted % shape.queues, in(posted), out(posted), shape.call_bytes / proto::size_of(dtype),
                     dtype, op);
    }
    return false;
  });
}

}  // namespace allsum::driver
