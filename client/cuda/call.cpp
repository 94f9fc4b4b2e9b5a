#include "client/cuda/call.hpp"

#include "client/cuda/failure.hpp"
#include "client/cuda/gpu.hpp"
#include "client/lib/boundary.hpp"
#include "proto/limits.hpp"

namespace allsum::cuda {
namespace {

constexpr int kRankBits = 12;
constexpr uint64_t kRankMask = (uint64_t{1} << kRankBits) - 1;
static_assert(proto::kMaxRanks <= kRankMask + 1 && (proto::kMaxCount << kRankBits) < uint64_t{1} << 63);

void check_buffer(const char* name, CUdeviceptr buffer, Dtype dtype) {
  require(buffer != 0, "the ", name, " buffer is null");
  require(buffer % size_of(dtype) == 0, "the ", name, " buffer is not aligned to ", name_of(dtype));
  require(is_device_memory(buffer), "the ", name, " buffer is not GPU memory; allsum.h takes host memory");
}

std::string describe_form(uint64_t form) {
  const auto kind = static_cast<Kind>(form & 15);
  const auto dtype = static_cast<Dtype>(form >> 4 & 15);
  const auto op = static_cast<Op>(form >> 8 & 15);
  const auto wire = static_cast<proto::Wire>(form >> 12 & 15);
  if (!is_valid(kind) || !is_valid(dtype) || !is_valid(op) || !is_valid(wire)) return "an unknown call";
  return cat(name_of(kind), " (", name_of(dtype), reduces(kind) ? cat(", ", name_of(op)) : "",
             wire != proto::Wire::kExact ? cat(", sent as ", name_of(wire)) : "",
             has_root(kind) ? cat(", root ", form >> 16) : "", ")");
}

std::string describe_count(uint64_t count) { return cat(count, " elements"); }

}  // namespace

void validate(const GpuCall& call, int rank, int world_size) {
  require(call.root >= 0 && call.root < world_size, "root ", call.root, " is not in a world of ", world_size);
  require(call.count <= proto::kMaxCount, "a count of ", call.count, " is above the limit of ",
          proto::kMaxCount);
  if (call.count == 0) return;
  const client::BufferUse use{call.kind, call.root, rank, world_size};
  if (use.reads_input()) check_buffer("send", call.send, call.dtype);
  if (use.writes_output()) check_buffer("receive", call.recv, call.dtype);
  require(!use.overlap_wrongly(call.send, call.recv, call.count * size_of(call.dtype)),
          "the send and receive buffers overlap, and the call is not in place");
}

Signature signature_of(const GpuCall& call) {
  return {call.count, static_cast<uint64_t>(call.kind) | static_cast<uint64_t>(call.dtype) << 4 |
                          static_cast<uint64_t>(call.op) << 8 | static_cast<uint64_t>(call.wire) << 12 |
                          static_cast<uint64_t>(call.root) << 16};
}

std::string describe(const Signature& signature) {
  return describe_form(signature.form) + " of " + describe_count(signature.count);
}

PackedSignature pack(const Signature& signature, int rank) {
  const auto count = static_cast<int64_t>(signature.count << kRankBits) | rank;
  const auto form = static_cast<int64_t>(signature.form << kRankBits) | rank;
  return {form, ~form, count, ~count};  // the maximum of ~x gives the minimum of x
}

void throw_mismatch(uint64_t call, int rank, const std::string& has, int other,
                    const std::string& other_has) {
  throw GpuFailure(ALLSUM_MISMATCH, "ranks disagree on call ", call, ": rank ", rank, " has ", has,
                   ", and rank ", other, " has ", other_has)
      .blaming({rank, other}, call);
}

void check_agreement(const PackedSignature& maximum, uint64_t call) {
  for (const size_t field : {0, 2}) {
    const auto most = static_cast<uint64_t>(maximum[field]);
    const auto least = static_cast<uint64_t>(~maximum[field + 1]);
    if (most >> kRankBits == least >> kRankBits) continue;
    const auto words = field == 0 ? describe_form : describe_count;
    throw_mismatch(call, static_cast<int>(least & kRankMask), words(least >> kRankBits),
                   static_cast<int>(most & kRankMask), words(most >> kRankBits));
  }
}

}  // namespace allsum::cuda
