#include "tests/sim/buffers.hpp"

#include <cstring>
#include <map>

#include "common/base/text.hpp"
#include "tests/sim/coverage.hpp"

namespace allsum::sim {
namespace {

using proto::Dtype;
using proto::Kind;
using reference::Bytes;

constexpr std::byte kUnwritten{0xcd};
constexpr std::byte kScribble{0x5a};

// The reference is slow, so calls take slices of tables that are worked out once. The second half of a table
// has runs of zeros: some on one rank, some on all.
const Bytes& input_table(const proto::Call& call, size_t rank) {
  static std::map<std::tuple<Dtype, bool, size_t>, Bytes> tables;
  const bool has_groups = call.wire == proto::Wire::kInt8;
  Bytes& table = tables[{call.dtype, has_groups, rank}];
  if (!table.empty()) return table;
  table =
      (has_groups ? reference::make_gradient : reference::make_input)(call.dtype, rank, kTableElements, 0);
  for (size_t i = table.size() / 2; i < table.size(); ++i) {
    if (Random(i / 150).one_in(3) || Random(i / 100 * 64 + rank).one_in(2)) table[i] = {};
  }
  return table;
}

Bytes slice(const Bytes& table, Dtype dtype, size_t first, size_t count) {
  return {table.data() + first * size_of(dtype), table.data() + (first + count) * size_of(dtype)};
}

Bytes fold_slices(const proto::Call& call, size_t world_size, size_t first, size_t count) {
  std::vector<Bytes> inputs(world_size);
  for (size_t rank = 0; rank < world_size; ++rank)
    inputs[rank] = slice(input_table(call, rank), call.dtype, first, count);
  return reference::fold(call.dtype, call.op, inputs, call.wire);
}

// The result of the call's count of elements from `first` on.
Bytes result_of(const proto::Call& call, size_t world_size, size_t first) {
  // Its groups start at `first`, so no table serves.
  if (call.wire == proto::Wire::kInt8) return fold_slices(call, world_size, first, call.count);
  static std::map<std::tuple<Dtype, proto::Wire, proto::Op, size_t>, Bytes> tables;
  Bytes& table = tables[{call.dtype, call.wire, call.op, world_size}];
  if (table.empty()) table = fold_slices(call, world_size, 0, kTableElements);
  return slice(table, call.dtype, first, call.count);
}

}  // namespace

Buffers::Buffers(const CallSpec& step, size_t rank, size_t world_size)
    : step_(step), rank_(rank), world_size_(world_size) {
  const proto::Call& call = step.call;
  const std::byte* values = input_table(call, rank).data() + step.offset * size_of(call.dtype);
  input_.assign(values, values + bytes_of(Kind::kReduceScatter));
  memory_.assign(std::max(bytes_of(Kind::kAllGather), step.in_place ? input_.size() : 0), kUnwritten);
  if (!step.in_place) return;
  const size_t own_part = rank * call.count * size_of(call.dtype);
  in_offset_ = call.kind == Kind::kAllGather ? own_part : 0;
  out_offset_ = call.kind == Kind::kReduceScatter ? own_part : 0;
  std::ranges::copy(input_, memory_.data() + in_offset_);
}

size_t Buffers::bytes_of(Kind has_a_part_per_rank) const {
  const proto::Call& call = step_.call;
  return call.count * size_of(call.dtype) * (call.kind == has_a_part_per_rank ? world_size_ : 1);
}

uint64_t Buffers::check(bool drifts) const {
  const proto::Call& call = step_.call;
  const size_t element = size_of(call.dtype);
  const size_t part = call.count * element;
  Buffers expected(step_, rank_, world_size_);
  const auto expect = [&](const Bytes& table, size_t to_part) {
    std::copy_n(table.data() + step_.offset * element, part, expected.out() + to_part * part);
  };
  if (call.kind == Kind::kAllGather) {
    for (size_t rank = 0; rank < world_size_; ++rank) expect(input_table(call, rank), rank);
  } else if (call.kind == Kind::kBroadcast) {
    expect(input_table(call, call.root), 0);
  } else if (call.kind != Kind::kReduce || call.root == rank_) {
    const size_t first = step_.offset + (call.kind == Kind::kReduceScatter ? rank_ * call.count : 0);
    std::ranges::copy(result_of(call, world_size_, first), expected.out());
  }

  uint64_t digest = 0;
  for (size_t i = 0; drifts && reduces(call.kind) && i < part; i += element) {
    expected.out()[i] = memory_[out_offset_ + i];
    digest = proto::mix(digest, static_cast<uint64_t>(expected.out()[i]));
  }
  const auto same = [](const Bytes& one, const Bytes& other) {
    return one.empty() || std::memcmp(one.data(), other.data(), one.size()) == 0;
  };
  std::string problem =
      same(memory_, expected.memory_) ? "" : reference::difference(call.dtype, memory_, expected.memory_);
  if (!same(input_, expected.input_)) problem = "its input was changed";
  if (!problem.empty())
    throw Violation(cat("wrong result on rank ", rank_, " of ", describe(call), ": ", problem));
  return call.kind == Kind::kAllReduce ? digest : 0;
}

void Buffers::scribble() {
  std::ranges::fill(input_, kScribble);
  std::ranges::fill(memory_, kScribble);
}

bool Buffers::is_untouched() const {
  return memory_.empty() || (memory_[0] == kScribble &&
                             std::memcmp(memory_.data(), memory_.data() + 1, memory_.size() - 1) == 0);
}

}  // namespace allsum::sim
