#include "tests/faults/workload.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>
#include <utility>

namespace allsum::test {
namespace {

using proto::Dtype;
using proto::Kind;
using proto::Op;
using reference::Bytes;

void append(Bytes& to, const Bytes& values, size_t first, size_t count) {
  const size_t width = values.size() / InputTable::kLength;
  size_t filled = to.size();
  to.resize(filled + count * width);
  for (size_t at = first % InputTable::kLength * width; filled < to.size(); at = 0) {
    const size_t bytes = std::min(to.size() - filled, values.size() - at);
    std::memcpy(&to[filled], &values[at], bytes);
    filled += bytes;
  }
}

}  // namespace

InputTable::InputTable(size_t world_size, Dtype type, Op operation, const Hosts& hosts)
    : dtype(type),
      op(operation),
      inputs(reference::make_inputs(dtype, world_size, kLength)),
      folded(reference::fold_by_hosts(dtype, op, inputs, hosts)) {}

CheckedCall::CheckedCall(Communicator& comm, const InputTable& table, const Shape& shape)
    : comm_(comm), dtype_(table.dtype) {
  const auto [count, kind, offset, root, wire] = shape;
  const auto dtype = static_cast<allsum_dtype>(table.dtype);
  const allsum_op op = allsum_op_on_wire(static_cast<allsum_op>(table.op), wire);
  const size_t rank = comm.rank();
  const size_t own_part = rank * count * size_of(table.dtype);
  const bool has_parts = kind == Kind::kReduceScatter || kind == Kind::kAllGather;
  append(buffer_, table.inputs[rank], offset, has_parts ? count * table.inputs.size() : count);
  std::byte* data = buffer_.data();

  switch (kind) {
    case Kind::kAllReduce:
      append(expected_, table.folded, offset, count);
      request_ = comm.iallreduce(data, data, count, dtype, op);
      break;
    case Kind::kReduceScatter:
      append(expected_, table.folded, offset + rank * count, count);
      result_at_ = own_part;
      request_ = comm.ireduce_scatter(data, data + own_part, count, dtype, op);
      break;
    case Kind::kAllGather:
      for (size_t from = 0; from < table.inputs.size(); ++from)
        append(expected_, table.inputs[from], offset + from * count, count);
      request_ = comm.iallgather(data + own_part, data, count, dtype);
      break;
    case Kind::kBroadcast:
      append(expected_, table.inputs[root], offset, count);
      request_ = comm.ibroadcast(data, data, count, dtype, root);
      break;
    case Kind::kReduce:
      append(expected_, comm.rank() == root ? table.folded : table.inputs[rank], offset, count);
      request_ = comm.ireduce(data, data, count, dtype, op, root);
      break;
    case Kind::kBarrier:
      request_ = comm.ibarrier();
  }
}

CheckedCall::~CheckedCall() {
  if (request_) comm_.abort();
}

std::string CheckedCall::finish() {
  std::exchange(request_, std::nullopt)->wait();
  const auto result = std::span(buffer_).subspan(result_at_, expected_.size());
  std::string difference = reference::difference(dtype_, result, expected_);
  std::ranges::fill(buffer_, std::byte{0x5a});
  return difference;
}

Workload::Workload(size_t world_size, size_t most_bytes, const Hosts& hosts)
    : tables_{InputTable(world_size, Dtype::kFloat32, Op::kSum, hosts),
              InputTable(world_size, Dtype::kBfloat16, Op::kAvg, hosts),
              InputTable(world_size, Dtype::kInt64, Op::kSum, hosts)},
      most_bytes_(most_bytes) {}

std::string Workload::step(Communicator& comm, uint64_t number) const {
  constexpr std::array kKinds = {Kind::kAllReduce, Kind::kAllReduce, Kind::kAllReduce, Kind::kReduceScatter,
                                 Kind::kAllGather, Kind::kBroadcast, Kind::kReduce,    Kind::kBarrier};
  std::mt19937_64 random(number);
  const size_t ranks = comm.world_size();
  std::deque<CheckedCall> calls;
  for (size_t left = 1 + random() % 3; left > 0; --left) {
    const InputTable& table = tables_[random() % tables_.size()];
    const Kind kind = kKinds[random() % kKinds.size()];
    const size_t parts = kind == Kind::kReduceScatter || kind == Kind::kAllGather ? ranks : 1;
    const size_t most = random() % 4 == 0 ? 8 : most_bytes_ / size_of(table.dtype) / parts;
    calls.emplace_back(comm, table,
                       Shape{random() % (most + 1), kind, random() % InputTable::kLength,
                             static_cast<int>(random() % ranks)});
  }
  std::string first_difference;
  for (CheckedCall& call : calls) {
    const std::string difference = call.finish();
    if (first_difference.empty()) first_difference = difference;
  }
  return first_difference;
}

}  // namespace allsum::test
