// Messages as bytes: a length and its guard, the message's number, its fields, and a checksum.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "proto/disagreement.hpp"
#include "proto/messages.hpp"
#include "proto/plan.hpp"

namespace allsum::proto {

inline constexpr size_t kMaxMessageBytes = 32 << 10;
inline constexpr size_t kMaxHandshakeBytes = 512;

// Appends to `out`. Strings are cut to kMaxText.
void encode(const Message& message, std::vector<std::byte>& out);
// Appends `body`, which is a message's number and fields, with its length and checksum.
void append_frame(std::span<const std::byte> body, std::vector<std::byte>& out);

// The payload of a kFault frame, of at most kMaxText bytes. If the groups do not all fit, the smallest are
// left out, since the largest one decides who is blamed.
std::vector<std::byte> encode_fault(Disagreement disagreement);
std::optional<Disagreement> decode_fault(std::span<const std::byte> payload);

// A whole kPlan frame, and the plan in the payload of one.
std::vector<std::byte> plan_frame(uint64_t first_chunk, const Plan& plan);
std::optional<Plan> decode_plan(std::span<const std::byte> payload);

// Finds messages in a byte stream. It asks for no byte beyond the current one, so the stream can switch to
// TLS or to chunks after any of them.
class MessageReader {
 public:
  // kMalformed: the checksum is right, but the message cannot be decoded. That, or damage, ends all reading.
  enum class State { kSound, kDamaged, kMalformed };

  void set_limit(size_t bytes) { limit_ = bytes; }

  // Where the next bytes go. Empty unless the state is kSound.
  std::span<std::byte> room();
  std::optional<Message> filled(size_t bytes);
  State state() const { return state_; }
  // All bytes of the message that filled() has just returned, with the fields that this build does not know.
  std::span<const std::byte> frame() const { return buffer_; }

 private:
  void on_prefix();
  std::optional<Message> on_frame();

  size_t limit_ = kMaxMessageBytes;
  std::vector<std::byte> buffer_;
  size_t held_ = 0;
  State state_ = State::kSound;
};

}  // namespace allsum::proto
