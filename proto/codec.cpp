#include "proto/codec.hpp"

#include <cstring>
#include <string_view>
#include <type_traits>
#include <utility>

#include "proto/limits.hpp"

namespace allsum::proto {
namespace {

template <class T>
concept Plain = std::is_trivially_copyable_v<T>;

class Writer {
 public:
  explicit Writer(std::vector<std::byte>& out) : out_(out) {}

  void put(const Plain auto& value) { append(&value, sizeof value); }
  void put(const std::string& text) { put_list(std::string_view(text).substr(0, kMaxText)); }
  void put(const View& view) {
    put_list(view.turns);
    put(view.revision);
    put_list(view.speeds);
  }
  void put(const std::vector<LongWait>& waits) { put_list(waits); }
  void put(const Ranks& ranks) {
    std::vector<uint8_t> bitmap(ranks.empty() ? 0 : ranks.back() / 8 + 1);
    for (const uint16_t rank : ranks) bitmap[rank / 8] |= 1U << rank % 8;
    put_list(bitmap);
  }

 private:
  void put_list(const auto& items) {
    put(static_cast<uint16_t>(items.size()));
    append(items.data(), items.size() * sizeof items[0]);
  }

  void append(const void* data, size_t size) {
    out_.resize(out_.size() + size);
    if (size > 0) std::memcpy(&out_[out_.size() - size], data, size);
  }

  std::vector<std::byte>& out_;
};

// Each `get` is false if the bytes run out or a list is too long.
class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : rest_(bytes) {}

  bool get(Plain auto& value) { return take(&value, sizeof value); }
  bool get(bool& flag) {
    uint8_t byte = 0;
    if (!get(byte)) return false;
    flag = byte != 0;
    return true;
  }
  bool get(std::string& text) { return get_list(text, kMaxText); }
  bool get(View& view) {
    return get_list(view.turns, kMaxReducers) && get(view.revision) && get_list(view.speeds, kMaxReducers) &&
           view.speeds.size() == view.size();
  }
  bool get(std::vector<LongWait>& waits) { return get_list(waits, kMaxLongWaits); }
  bool get(Ranks& ranks) {
    std::vector<uint8_t> bitmap;
    if (!get_list(bitmap, kMaxRanks / 8)) return false;
    for (size_t rank = 0; rank < bitmap.size() * 8; ++rank) {
      if ((bitmap[rank / 8] >> rank % 8 & 1) != 0) ranks.push_back(static_cast<uint16_t>(rank));
    }
    return true;
  }

 private:
  bool get_list(auto& items, size_t most) {
    uint16_t size = 0;
    if (!get(size) || size > most) return false;
    items.resize(size);
    return take(items.data(), size * sizeof items[0]);
  }

  bool take(void* data, size_t size) {
    if (size > rest_.size()) return false;
    if (size > 0) std::memcpy(data, rest_.data(), size);
    rest_ = rest_.subspan(size);
    return true;
  }

  std::span<const std::byte> rest_;
};

template <size_t Number = 0>
std::optional<Message> decode(size_t number, Reader& reader) {
  if constexpr (Number == std::variant_size_v<Message>) {
    return std::nullopt;
  } else {
    if (number != Number) return decode<Number + 1>(number, reader);
    std::variant_alternative_t<Number, Message> body;
    if (!std::apply([&](auto&... field) { return (reader.get(field) && ...); }, body.fields(body))) {
      return std::nullopt;
    }
    return Message(std::move(body));
  }
}

}  // namespace

void encode(const Message& message, std::vector<std::byte>& out) {
  const size_t start = out.size();
  Writer writer(out);
  writer.put(uint32_t{0});
  writer.put(static_cast<uint8_t>(message.index()));
  std::visit(
      [&](const auto& body) {
        std::apply([&](const auto&... field) { (writer.put(field), ...); }, body.fields(body));
      },
      message);
  const auto length = static_cast<uint32_t>(out.size() - start - sizeof(uint32_t));
  std::memcpy(&out[start], &length, sizeof length);
}

std::optional<Message> MessageReader::filled(size_t bytes) {
  held_ += bytes;
  if (malformed() || held_ < buffer_.size()) return std::nullopt;
  if (!in_body_) {
    uint32_t length = 0;
    std::memcpy(&length, buffer_.data(), sizeof length);
    expect(length <= limit_ ? length : 0, true);
    return std::nullopt;
  }
  Reader reader{std::span(buffer_).subspan(1)};
  std::optional<Message> message = decode(static_cast<size_t>(buffer_[0]), reader);
  expect(message ? kLengthBytes : 0, false);
  return message;
}

void MessageReader::expect(size_t bytes, bool in_body) {
  buffer_.resize(bytes);
  held_ = 0;
  in_body_ = in_body;
}

}  // namespace allsum::proto
