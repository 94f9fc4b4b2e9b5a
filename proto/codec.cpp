#include "proto/codec.hpp"

#include <cstring>
#include <string_view>
#include <type_traits>
#include <utility>

#include "proto/checksum.hpp"
#include "proto/limits.hpp"

namespace allsum::proto {
namespace {

using ByteSpan = std::span<const std::byte>;

template <class T>
concept HasFields = requires(T& value) { T::fields(value); };
template <class T>
concept Plain = std::is_trivially_copyable_v<T> && !HasFields<T>;

// The guard is the length's complement. Without it a damaged length could leave the reader waiting for ever.
struct Prefix {
  uint16_t length;
  uint16_t guard;
};
constexpr size_t kChecksumBytes = sizeof(uint32_t);

// Open and Refusal are read by peers of every version, to which the prefix is one 32-bit length.
uint16_t guard_for(std::byte number, uint16_t length) {
  constexpr std::byte kOpen{0};
  constexpr std::byte kRefusal{3};
  return number == kOpen || number == kRefusal ? 0 : static_cast<uint16_t>(~length);
}

template <class T>
T load(ByteSpan bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

bool ends_with_its_checksum(ByteSpan bytes) {
  return bytes.size() > kChecksumBytes &&
         load<uint32_t>(bytes.last(kChecksumBytes)) == checksum(bytes.data(), bytes.size() - kChecksumBytes);
}

class Writer {
 public:
  explicit Writer(std::vector<std::byte>& out) : out_(out) {}

  void put_fields(const HasFields auto& value) {
    std::apply([&](const auto&... field) { (put(field), ...); }, value.fields(value));
  }

  void put(const Plain auto& value) { append(std::as_bytes(std::span(&value, 1))); }
  // With a length in front, so that it can gain fields wherever it stands.
  void put(const HasFields auto& value) {
    std::vector<std::byte> bytes;
    Writer(bytes).put_fields(value);
    put(bytes);
  }
  void put(const std::string& text) { put_list(std::string_view(text).substr(0, kMaxText)); }
  template <class T>
  void put(const std::vector<T>& items) {
    put_list(items);
  }
  void put(const Ranks& ranks) {
    std::vector<uint8_t> bitmap(ranks.empty() ? 0 : ranks.back() / 8 + 1);
    for (const uint16_t rank : ranks) bitmap[rank / 8] |= 1U << rank % 8;
    put(bitmap);
  }

  void append(ByteSpan bytes) { out_.insert(out_.end(), bytes.begin(), bytes.end()); }

 private:
  void put_list(const auto& items) {
    put(static_cast<uint16_t>(items.size()));
    for (const auto& item : items) put(item);
  }

  std::vector<std::byte>& out_;
};

// Each `get` is false if the bytes run out or a list is too long.
class Reader {
 public:
  explicit Reader(ByteSpan bytes) : rest_(bytes) {}

  // Fields that an older peer lacks keep their defaults, and those that a newer one adds are left unread.
  bool get_fields(HasFields auto& value) {
    return std::apply([&](auto&... field) { return ((rest_.empty() || get(field)) && ...); },
                      value.fields(value));
  }

 private:
  template <Plain T>
  bool get(T& value) {
    if (rest_.size() < sizeof value) return false;
    value = load<T>(rest_);
    rest_ = rest_.subspan(sizeof value);
    return true;
  }
  bool get(bool& flag) {
    uint8_t byte = 0;
    if (!get(byte)) return false;
    flag = byte != 0;
    return true;
  }
  bool get(HasFields auto& value) { return get_nested(value); }
  bool get(View& view) {
    return get_nested(view) && view.lanes <= kMaxLanes &&
           std::ranges::adjacent_find(view.entries, std::greater_equal(), &View::Entry::reducer) ==
               view.entries.end();
  }
  bool get(std::string& text) { return get_list(text, kMaxText); }
  bool get(std::vector<View::Entry>& entries) { return get_list(entries, kMaxViewEntries); }
  bool get(std::vector<OwnReducer>& reducers) { return get_list(reducers, kMaxOwnReducers); }
  bool get(std::vector<Joiner>& joiners) { return get_list(joiners, kMaxJoiners); }
  bool get(Weights& weights) { return get_list(weights, kMaxReducers); }
  bool get(std::vector<LongWait>& waits) { return get_list(waits, kMaxLongWaits); }
  bool get(std::vector<Disagreement::HeaderGroup>& groups) {
    return get_list(groups, Disagreement::kMaxGroups);
  }
  bool get(Ranks& ranks) {
    std::vector<uint8_t> bitmap;
    if (!get_list(bitmap, kMaxRanks / 8)) return false;
    for (size_t rank = 0; rank < bitmap.size() * 8; ++rank) {
      if ((bitmap[rank / 8] >> rank % 8 & 1) != 0) ranks.push_back(static_cast<uint16_t>(rank));
    }
    return true;
  }

  bool get_nested(HasFields auto& value) {
    uint16_t size = 0;
    if (!get(size) || size > rest_.size()) return false;
    Reader inner(rest_.first(size));
    rest_ = rest_.subspan(size);
    return inner.get_fields(value);
  }

  bool get_list(auto& items, size_t most) {
    uint16_t size = 0;
    if (!get(size) || size > most) return false;
    items.resize(size);
    return std::ranges::all_of(items, [&](auto& item) { return get(item); });
  }

  ByteSpan rest_;
};

template <size_t Number = 0>
std::optional<Message> decode(ByteSpan body) {
  if constexpr (Number == std::variant_size_v<Message>) {
    return std::nullopt;
  } else {
    if (static_cast<size_t>(body[0]) != Number) return decode<Number + 1>(body);
    std::variant_alternative_t<Number, Message> message;
    if (!Reader(body.subspan(1)).get_fields(message)) return std::nullopt;
    return Message(std::move(message));
  }
}

// Protocol 1 has no checksum. Its Open and Refusal are still read, so that both sides can name the versions.
std::optional<Message> decode_without_checksum(ByteSpan body) {
  std::optional<Message> message = decode(body);
  if (!message) return std::nullopt;
  if (auto* open = std::get_if<Open>(&*message)) {
    open->is_verified = false;
    return message;
  }
  constexpr size_t kBytesBeforeReason = 4;
  const auto* refusal = std::get_if<Refusal>(&*message);
  const bool ends_with_reason =
      refusal != nullptr && body.size() == kBytesBeforeReason + refusal->reason.size();
  return ends_with_reason ? message : std::nullopt;
}

}  // namespace

void encode(const Message& message, std::vector<std::byte>& out) {
  std::vector<std::byte> body = {static_cast<std::byte>(message.index())};
  std::visit([&](const auto& fields) { Writer(body).put_fields(fields); }, message);
  append_frame(body, out);
}

void append_frame(ByteSpan body, std::vector<std::byte>& out) {
  const auto length = static_cast<uint16_t>(body.size() + kChecksumBytes);
  Writer writer(out);
  writer.put(Prefix{length, guard_for(body[0], length)});
  writer.append(body);
  writer.put(checksum(body.data(), body.size()));
}

std::vector<std::byte> encode_fault(Disagreement disagreement) {
  auto& groups = disagreement.groups;
  const auto size = [](const Disagreement::HeaderGroup& group) { return group.ranks.size(); };
  for (;; groups.erase(std::ranges::min_element(groups.rbegin(), groups.rend(), {}, size).base() - 1)) {
    if (groups.size() > Disagreement::kMaxGroups) continue;
    std::vector<std::byte> payload;
    Writer(payload).put_fields(disagreement);
    if (payload.size() <= kMaxText) return payload;
  }
}

std::optional<Disagreement> decode_fault(ByteSpan payload) {
  Disagreement disagreement;
  return Reader(payload).get_fields(disagreement) ? std::optional(disagreement) : std::nullopt;
}

std::vector<std::byte> plan_frame(uint64_t first_chunk, const Plan& plan) {
  std::vector<std::byte> frame(kHeaderBytes);
  Writer(frame).put_fields(plan);
  ChunkHeader header{
      .chunk = first_chunk, .bytes = static_cast<uint32_t>(frame.size() - kHeaderBytes), .form = Form::kPlan};
  seal(header, &frame[kHeaderBytes]);
  std::memcpy(frame.data(), &header, kHeaderBytes);
  return frame;
}

std::optional<Plan> decode_plan(ByteSpan payload) {
  Plan plan;
  return Reader(payload).get_fields(plan) ? std::optional(plan) : std::nullopt;
}

std::span<std::byte> MessageReader::room() {
  if (state_ != State::kSound) return {};
  if (held_ == 0) buffer_.resize(sizeof(Prefix));
  return std::span(buffer_).subspan(held_);
}

std::optional<Message> MessageReader::filled(size_t bytes) {
  if (bytes == 0) return std::nullopt;
  held_ += bytes;
  if (held_ == sizeof(Prefix)) on_prefix();
  if (held_ <= sizeof(Prefix)) return std::nullopt;
  if (held_ == buffer_.size()) return on_frame();
  // Where the length has no guard, a damaged length shows as a right checksum before the end of the frame.
  const ByteSpan so_far = frame().first(held_).subspan(sizeof(Prefix));
  if (load<Prefix>(buffer_).guard == 0 && ends_with_its_checksum(so_far)) state_ = State::kDamaged;
  return std::nullopt;
}

void MessageReader::on_prefix() {
  const auto [length, guard] = load<Prefix>(buffer_);
  const bool is_guarded = guard == static_cast<uint16_t>(~length);
  if (length > 0 && length <= limit_ && (is_guarded || guard == 0)) {
    buffer_.resize(sizeof(Prefix) + length);
  } else {
    state_ = is_guarded ? State::kMalformed : State::kDamaged;
  }
}

std::optional<Message> MessageReader::on_frame() {
  held_ = 0;
  const ByteSpan rest = frame().subspan(sizeof(Prefix));
  const bool is_intact = ends_with_its_checksum(rest);
  std::optional<Message> message;
  if (is_intact) {
    message = decode(rest.first(rest.size() - kChecksumBytes));
  } else if (load<Prefix>(buffer_).guard == 0) {
    message = decode_without_checksum(rest);
  }
  if (!message) state_ = is_intact ? State::kMalformed : State::kDamaged;
  return message;
}

}  // namespace allsum::proto
