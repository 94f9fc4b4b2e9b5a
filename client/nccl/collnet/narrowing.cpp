#include "client/nccl/collnet/narrowing.hpp"

#include <algorithm>
#include <atomic>

#include "client/nccl/report.hpp"
#include "common/base/text.hpp"

namespace allsum::nccl {
namespace {

constexpr const char* kOwnTunerFile = "libnccl-net-allsum.so";

constinit std::atomic<bool> has_tunable_chunks = false;

}  // namespace

void note_tunable_chunks() { has_tunable_chunks = true; }

// NCCL loads the tuner only after the vote. With no name given, it prefers any libnccl-tuner.so to ours.
bool may_have_foreign_chunks() {
  const std::string path = config::variable("NCCL_TUNER_PLUGIN").value_or("");
  return has_tunable_chunks && path != kOwnTunerFile && !path.ends_with(cat("/", kOwnTunerFile));
}

proto::Wire wire_of_group(std::span<const MemberHandle> members) {
  const proto::Wire asked = members.front().tuning.wire;
  if (asked == proto::Wire::kExact) return asked;
  if (std::ranges::any_of(members, &MemberHandle::may_have_foreign_chunks)) {
    log_warning_once(
        cat("all calls stay exact despite ALLSUM_WIRE, because another tuner could pad a short "
            "one to look long; set NCCL_TUNER_PLUGIN=",
            kOwnTunerFile, " on every node"));
    return proto::Wire::kExact;
  }
  if (asked != proto::Wire::kInt8) return asked;
  // A call's last values would share a scale with stale ones, of which a large one or a NaN would erase them.
  log_warning_once(
      "ALLSUM_WIRE=int8 acts as bf16 under NCCL, whose padding could spoil the scale of real values: fp32 is "
      "sent as bf16, and 16-bit types stay exact");
  return proto::Wire::kBf16;
}

}  // namespace allsum::nccl
