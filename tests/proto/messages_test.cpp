// Messages: their recorded bytes, seeded properties, and the text made from them.
#include <random>

#include "common/base/text.hpp"
#include "proto/codec.hpp"
#include "proto/limits.hpp"
#include "tests/proto/trickle.hpp"
#include "tests/support/catch.hpp"

using namespace allsum::proto;

namespace {

using State = MessageReader::State;

template <class T>
void scramble(T& value, Random& random) {
  if constexpr (std::is_same_v<T, Ranks>) {
    for (size_t rank = random() % 9; rank < kMaxRanks; rank += 1 + random() % 900) value.push_back(rank);
  } else if constexpr (requires { T::fields(value); }) {
    std::apply([&](auto&... field) { (scramble(field, random), ...); }, T::fields(value));
    if constexpr (std::is_same_v<T, View>) {
      std::ranges::sort(value.entries, {}, &View::Entry::reducer);
      value.entries.erase(std::ranges::unique(value.entries, {}, &View::Entry::reducer).begin(),
                          value.entries.end());
      value.lanes %= kMaxLanes;
    }
  } else if constexpr (std::ranges::range<T>) {
    if constexpr (std::is_same_v<T, std::string>) value.resize(random() % 300);
    if constexpr (std::is_same_v<T, std::vector<LongWait>>) value.resize(random() % (kMaxLongWaits + 1));
    if constexpr (std::is_same_v<T, std::vector<View::Entry>>) value.resize(random() % 40);
    if constexpr (std::is_same_v<T, std::vector<OwnReducer>>) value.resize(random() % 9);
    if constexpr (std::is_same_v<T, std::vector<Joiner>>) value.resize(random() % 9);
    for (auto& item : value) scramble(item, random);
  } else if constexpr (std::is_same_v<T, bool>) {
    value = random() % 2 == 0;
  } else {
    value = static_cast<T>(static_cast<uint8_t>(random()) * (sizeof(T) > 1 ? random() : 1));
  }
}

template <size_t Number = 0>
Message random_message(size_t number, Random& random) {
  if constexpr (Number + 1 < std::variant_size_v<Message>) {
    if (number != Number) return random_message<Number + 1>(number, random);
  }
  std::variant_alternative_t<Number, Message> body;
  scramble(body, random);
  return body;
}

bool same(const Message& one, const Message& other) {
  const auto same_fields = [&]<class T>(const T& body) {
    return T::fields(body) == T::fields(std::get<T>(other));
  };
  return one.index() == other.index() && std::visit(same_fields, one);
}

std::vector<Message> read_all(std::span<const std::byte> rest, MessageReader& reader, Random& random) {
  std::vector<Message> messages;
  while (!rest.empty() && !reader.room().empty()) {
    if (auto message = reader.filled(trickle(rest, reader.room(), random))) messages.push_back(*message);
  }
  return messages;
}

// Without its length and checksum.
Bytes body_of(const Message& message) {
  Bytes wire;
  encode(message, wire);
  return {wire.begin() + 4, wire.end() - 4};
}

// Nothing if it is malformed.
std::optional<Message> read_body(const Bytes& body) {
  Bytes wire;
  append_frame(body, wire);
  MessageReader reader;
  Random random(0);
  const std::vector<Message> messages = read_all(wire, reader, random);
  return reader.state() == State::kMalformed ? std::nullopt : std::optional(messages.at(0));
}

void check_bytes(const Bytes& bytes, std::string recorded) {
  std::erase(recorded, ' ');
  CHECK(allsum::to_hex({reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()}) == recorded);
}

}  // namespace

// tests/release/test_wire.py has the bytes of Open, Challenge, Proof, Start and StatusRequest.
TEST_CASE("messages have their recorded bytes, with a different value in each field") {
  const auto pin = [](const Message& message, const std::string& hex) { check_bytes(body_of(message), hex); };
  const View view{{{1, 2, 3}, {4, 5, 6}}, 7, 8, {9, 10, 11, 12}, 13, {1, 2}, {2}};
  const std::string view_hex =
      " 4a00 0200 1000 0100000000000000 02000000 03000000 1000 0400000000000000 05000000 06000000 0700 "
      "08000000"
      " 1200 09000000 0a00000000000000 0b000000 0c00 0d000000 0100 06 0100 04 ";
  const Cause cause{"c", {3}, true};
  const std::string cause_hex = " 0700 0100 63 0100 08 01";
  pin(Refusal{.status = Status::kMismatch, .reason = "no", .is_damage = true, .ranks = {1}},
      "03 04 0200 6e6f 01 0100 02");
  pin(Attach{.session = 1, .lane = 2, .rank = 3}, "04 0100000000000000 0200 0300");
  pin(Join{.job = "j",
           .rank_incarnation = 1,
           .job_incarnation = 2,
           .rank = 3,
           .world_size = 4,
           .chunk_bytes = 8,
           .window = 9,
           .wire = Wire::kInt8,
           .silence_ms = 11,
           .colocated = true,
           .host_silence_ms = 12,
           .rank_label = 13,
           .host = 5,
           .combines = false,
           .own_reducer = {"h", 6, "s"},
           .generation = 14,
           .attempt = 15,
           .open_as = "o",
           .is_joiner = true,
           .launch = "l",
           .global_rank = 16},
      "05 0100 6a 0100000000000000 0200000000000000 0300 0400 08000000 09000000 03 0b000000 01 0c000000 "
      "0d000000"
      "0500000000000000 00 0800 0100 68 0600 0100 73 0e000000 0f00000000000000 0100 6f 01 0100 6c 10000000");
  pin(Invitation{1, "j", 2, 3, 4, 5, 6},
      "12 0100000000000000 0100 6a 02000000 0300000000000000 0400 0500 0600");
  pin(OwnReducers{{{"h", 6, "s"}}}, "11 0100 0800 0100 68 0600 0100 73");
  pin(ViewAck{.view = view, .first_missing = 4, .reach = 5, .cause = cause},
      "06" + view_hex + "0400000000000000 0500000000000000" + cause_hex);
  pin(Heartbeat{.first_missing = 1,
                .next_to_send = 2,
                .calls = 3,
                .closing = true,
                .accepts_rejoin = false,
                .unanswered = 4,
                .pool_size = 5},
      "07 0100000000000000 0200000000000000 0300000000000000 01 00 0400000000000000 0500");
  pin(Leave{.status = Status::kPeerLost,
            .first_missing = 1,
            .reason = "r",
            .ranks = {2},
            .reducer = 3,
            .call = 4,
            .goes_on = true,
            .departed = {0},
            .rank = 5},
      "08 05 0100000000000000 0100 72 0100 04 0300 0400000000000000 01 0100 01 0500");
  pin(NewView{.view = view, .cause = cause}, "09" + view_hex + cause_hex);
  pin(Report{.min_first_missing = 1,
             .min_next_to_send = 2,
             .min_calls = 3,
             .closing_at = 4,
             .behind = {0, 9},
             .absent = {1},
             .closed = {2},
             .silent = {7},
             .unreachable = {6},
             .stalled = {5},
             .attached = 5,
             .left = {4},
             .ended = {3},
             .joiners = {{6, 7}},
             .cpu_ns_per_mib = 8},
      "0b 0100000000000000 0200000000000000 0300000000000000 0400000000000000"
      "0200 0102 0100 02 0100 04 0100 80 0100 40 0100 20 05000000"
      "0100 10 0100 08 0100 0a00 0600000000000000 0700 08000000");
  pin(GoAway{}, "0c");
  const Bytes plan = plan_frame(1, {2, {128, 0}, 3});
  check_bytes({plan.begin() + kHeaderBytes, plan.end()}, "02000000 0200 80 00 0300");
  pin(ReducerState{.version = "v",
                   .instance = 1,
                   .uptime_ms = 2,
                   .threads = 3,
                   .memory_limit = 4,
                   .memory_reserved = 5,
                   .received_bytes = 6,
                   .sent_bytes = 7,
                   .chunks = 8,
                   .calls = 9,
                   .view_changes = 10,
                   .refusals = 11,
                   .jobs = 12},
      "0e 0100 76 0100000000000000 0200000000000000 03000000 0400000000000000 0500000000000000"
      "0600000000000000 0700000000000000 0800000000000000 0900000000000000 0a00000000000000"
      "0b00000000000000 0c000000");
  pin(JobState{.job = "j",
               .job_incarnation = 1,
               .world_size = 2,
               .pool_size = 3,
               .reducers_in_use = 4,
               .calls = 5,
               .result_bytes = 6,
               .recent_ms = 7,
               .open_call = 8,
               .open_call_text = "t",
               .open_ms = 9,
               .awaited = {0},
               .absent = {1},
               .closed = {2},
               .silent = {3},
               .first_non_finite = {10, {4}, 13},
               .latest_non_finite = {11, {5}, 14},
               .generation = 12,
               .open_as = "o",
               .is_joiner = true,
               .departed = {6},
               .launch = "l"},
      "0f 0100 6a 0100000000000000 0200 0300 0400 0500000000000000 0600000000000000 0700000000000000"
      "0800000000000000 0100 74 0900000000000000 0100 01 0100 02 0100 04 0100 08"
      "1300 0a00000000000000 0100 10 0d00000000000000 1300 0b00000000000000 0100 20 0e00000000000000"
      "0c000000 0100 6f 01 0100 40 0100 6c");
  const Observations seen{
      1, {2, 3, 4, 5, 6, {7, 8, 9, 10, 11, 12, 13}, {'r'}}, 14, true, {15, {}, 16}, {17, {}, 18}};
  const std::string seen_hex =
      "0100000000000000 c000 0200000000000000 0300000000000000 0400000000000000 0500000000000000"
      "0600000000000000 0700000000000000 0800000000000000 0900000000000000 0a00000000000000"
      "0b00000000000000 0c00000000000000 0d00000000000000 72" +
      std::string(190, '0') +
      "0e00000000000000 01 1200 0f00000000000000 0000 1000000000000000"
      "1200 1100000000000000 0000 1200000000000000";
  pin(seen, "13" + seen_hex);
  pin(RankState{.address = "a",
                .waited_us = 1,
                .recently_waited_us = 2,
                .long_waits = {{.ended_ms_ago = 3, .ms = 4}},
                .global_rank = 5,
                .host = 6,
                .observations = seen,
                .recently_held_up_us = 7},
      "10 0100 61 0100000000000000 0200000000000000 0100 0800 03000000 04000000"
      "05000000 0600000000000000 fb00" +
          seen_hex + "0700000000000000");
}

TEST_CASE("messages survive the wire however it is cut") {
  Random random(1);
  std::vector<Message> sent;
  Bytes wire;
  for (size_t i = 0; i < 2000; ++i)
    encode(sent.emplace_back(random_message(i % std::variant_size_v<Message>, random)), wire);
  MessageReader reader;
  CHECK(std::ranges::equal(read_all(wire, reader, random), sent, same));
}

TEST_CASE("a newer peer's extra fields are skipped") {
  Random random(2);
  for (size_t number = 0; number < std::variant_size_v<Message>; ++number) {
    const Message message = random_message(number, random);
    Bytes body = body_of(message);
    body.resize(body.size() + 9, std::byte{0xab});
    REQUIRE(same(read_body(body).value(), message));
  }
}

TEST_CASE("the fields that an older peer lacks keep their defaults, and half a field is malformed") {
  Bytes body = body_of(Join{.job = "j", .silence_ms = 7, .host_silence_ms = 9, .rank_label = 8});
  constexpr size_t kAfterLabel = 38;
  body.resize(body.size() - kAfterLabel - 2);
  CHECK_FALSE(read_body(body));
  body.resize(body.size() - 2);
  CHECK(same(read_body(body).value(), Join{.job = "j", .silence_ms = 7, .host_silence_ms = 9}));
}

TEST_CASE("a view can gain or lack fields in the middle of a message") {
  const View view = {{{1, 2, 3}}, 4, 5};
  const auto read_with_view_resized = [&](ptrdiff_t change) {
    Bytes body = body_of(ViewAck{view, 77});
    const auto view_end = body.begin() + 3 + static_cast<ptrdiff_t>(body[1]);
    change > 0 ? body.insert(view_end, change, std::byte{0xab}) : body.erase(view_end + change, view_end);
    body[1] = static_cast<std::byte>(static_cast<ptrdiff_t>(body[1]) + change);
    return read_body(body).value();
  };
  CHECK(same(read_with_view_resized(5), ViewAck{view, 77}));
  CHECK(same(read_with_view_resized(-32), ViewAck{{{{1, 2, 3}}, 4}, 77}));
}

TEST_CASE("no flipped bit in a message goes unnoticed, or leaves the reader waiting") {
  Random random(6);
  for (size_t number = 0; number < std::variant_size_v<Message>; ++number) {
    Bytes wire;
    encode(random_message(number, random), wire);
    for (size_t bit = 0; bit < 8 * std::min<size_t>(wire.size(), 100); ++bit) {
      Bytes damaged = wire;
      damaged[bit / 8] ^= std::byte{1} << bit % 8;
      MessageReader reader;
      const std::vector<Message> read = read_all(damaged, reader, random);
      CAPTURE(number, bit);
      REQUIRE((read.empty() ? reader.state() == State::kDamaged : !std::get<Open>(read[0]).is_verified));
    }
  }
}

TEST_CASE("an HTTP request is turned down after four bytes") {
  MessageReader reader;
  std::memcpy(reader.room().data(), "GET ", 4);
  CHECK_FALSE(reader.filled(4));
  CHECK(reader.room().empty());
}

TEST_CASE("a fault, and the chunk header within it, have the documented bytes") {
  const ChunkHeader header{
      1, {2, 3, 4, Kind::kReduce, Dtype::kFloat32, Wire::kInt8, Op::kMax}, 0x123456, Form::kInput, 5, 6, 7};
  const std::string header_hex =
      "0100000000000000 0200000000000000 0300000000000000 0400 04070302 0000 563412 01 05000000 06000000 "
      "07000000";
  check_bytes(encode_fault({.malformed = {1}, .groups = {{header, {0, 2}}}}),
              "0100 02 0100 3300" + header_hex + "0100 05");
}

TEST_CASE(
    "a fault of the largest job fits its frame and keeps the majority, and a malformed one names nobody") {
  Disagreement disagreement;
  for (uint16_t rank = 0; rank < kMaxRanks; ++rank)
    disagreement.add(rank, {.call = {.number = 5, .count = rank < 9 ? rank : 99U}});
  const Bytes payload = encode_fault(disagreement);
  REQUIRE(payload.size() <= kMaxText);
  const Failure failure = explain_fault(payload, kMaxRanks, {});
  CHECK_THAT(failure.text, Has("call 5: rank 0 asked") && Has("rank 16 and 4079 more asked"));
  CHECK(failure.ranks == Ranks{0, 1, 2, 3, 4, 5, 6, 7, 8});

  disagreement.groups[0].header.call.kind = Kind{6};
  for (const Bytes& bad : {encode_fault(disagreement), Bytes(payload.begin(), payload.end() - 1), Bytes()})
    CHECK_THAT(explain_fault(bad, kMaxRanks, {}).text, Has("account is malformed"));
}

TEST_CASE("users' text stays one line of text") {
  CHECK(allsum::printable("gr\xc3\xbc\xc3\x9f \xe2\x9c\x93") == "gr\xc3\xbc\xc3\x9f \xe2\x9c\x93");
  CHECK(allsum::printable("a\nb\x1b[2J\xff\xc2\x85\xe2\x9c") == R"(a\x0ab\x1b[2J\xff\xc2\x85\xe2\x9c)");
  CHECK(allsum::quote(R"(say "hi" \)") == R"("say \"hi\" \\")");
  CHECK(allsum::format_bytes(3 << 19) == "1.5 MiB");
}
