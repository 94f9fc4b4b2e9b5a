#include "proto/disagreement.hpp"

#include "common/base/text.hpp"
#include "proto/codec.hpp"
#include "proto/limits.hpp"

namespace allsum::proto {
namespace {

using HeaderGroup = Disagreement::HeaderGroup;

std::string describe_chunk(const ChunkHeader& header, const RankLabels& labels) {
  const bool has_parts = header.call.kind == Kind::kReduceScatter || header.call.kind == Kind::kAllGather;
  return cat("chunk ", header.chunk, " (", size_t{header.bytes}, " bytes",
             has_parts ? cat(" of rank ", labels.of(header.call.root), "'s part)") : ")");
}

std::string describe_groups(std::span<const HeaderGroup> groups, uint64_t first_call,
                            const RankLabels& labels) {
  std::string text = cat("the ranks disagree on call ", first_call);
  for (const HeaderGroup& group : groups) {
    const Call& call = group.header.call;
    text += cat(&group == groups.data() ? ": " : "; ", labels.format(group.ranks), " asked for ",
                describe(call, labels));
    if (call.number != first_call) text += cat(" in call ", call.number);
    const auto reads_the_same = [&](const HeaderGroup& other) {
      return other.header.call.number == call.number &&
             describe(other.header.call, labels) == describe(call, labels);
    };
    if (std::ranges::count_if(groups, reads_the_same) > 1)
      text += " and sent " + describe_chunk(group.header, labels);
  }
  return text;
}

}  // namespace

void Disagreement::add(uint16_t rank, const ChunkHeader& header) {
  const auto group =
      std::ranges::find_if(groups, [&](const HeaderGroup& each) { return same_chunk(each.header, header); });
  if (group != groups.end()) {
    group->ranks.push_back(rank);
  } else {
    groups.push_back({header, {rank}});
  }
}

Failure explain_fault(std::span<const std::byte> payload, size_t world_size, const RankLabels& labels) {
  const auto [malformed, groups] = decode_fault(payload).value_or(Disagreement());
  if (!malformed.empty()) {
    return {.status = Status::kMismatch,
            .text = labels.format(malformed) + " sent a malformed chunk",
            .ranks = malformed};
  }
  const auto is_valid_group = [world_size](const HeaderGroup& group) {
    return is_chunk(group.header) && is_well_formed(group.header, world_size, kMaxChunkBytes);
  };
  if (groups.empty() || !std::ranges::all_of(groups, is_valid_group))
    return {Status::kMismatch, "a reducer found that the ranks disagree, and its account is malformed"};

  uint64_t first_call = UINT64_MAX;
  for (const HeaderGroup& group : groups) first_call = std::min(first_call, group.header.call.number);
  const auto largest =
      std::ranges::max_element(groups, {}, [](const HeaderGroup& group) { return group.ranks.size(); });
  return {.status = Status::kMismatch,
          .text = describe_groups(groups, first_call, labels),
          .ranks = complement_of(largest->ranks, world_size),
          .call = first_call};
}

}  // namespace allsum::proto
