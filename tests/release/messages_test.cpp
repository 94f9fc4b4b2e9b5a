// Every message of version 2 as recorded bytes, with a different value in each field.
#include "tests/proto/message_bytes.hpp"
#include "tests/support/catch.hpp"

using namespace allsum::proto;
using namespace allsum::test;

namespace {

// `recorded` has no length and checksum. A later release may add fields at the end.
void pin(const Message& message, std::string recorded) {
  std::erase(recorded, ' ');
  CHECK(hex_of(body_of(message)).substr(0, recorded.size()) == recorded);
  const std::vector<std::byte> body = body_of(message);
  CHECK(body_of(read_body(std::span(body).first(recorded.size() / 2)).value()) == body);
}

View some_view() {
  View view;
  view.generations = {2, 1};
  view.revision = 3;
  view.weights = {128, 64};
  view.retries = 5;
  return view;
}
const std::string kView = " 1600 0200 02000000 01000000 03000000 0200 80 40 05000000 ";
const std::string kNonce = "0708" + std::string(60, '0');

}  // namespace

TEST_CASE("the handshake") {
  pin(Open{.oldest_version = 1, .newest_version = 2, .features = 3, .nonce = {7, 8}},
      "00 4153554d 0100 0200 0300000000000000" + kNonce);
  pin(Challenge{.version = 1, .features = 2, .nonce = {7, 8}}, "01 0100 0200000000000000" + kNonce);
  pin(Proof{.mac = {7, 8}}, "02" + kNonce);
  pin(Refusal{.status = Status::kMismatch, .reason = "no", .is_damage = true, .ranks = {1}},
      "03 04 0200 6e6f 01 0100 02");
}

TEST_CASE("a worker's messages") {
  pin(Attach{.session = 1, .lane = 2, .rank = 3}, "04 0100000000000000 0200 0300");
  pin(Join{.job = "j",
           .rank_incarnation = 1,
           .job_incarnation = 2,
           .rank = 3,
           .world_size = 4,
           .pool_size = 5,
           .reducer = 6,
           .pool_digest = 7,
           .pool = "p",
           .chunk_bytes = 8,
           .window = 9,
           .lanes = 10,
           .silence_ms = 11,
           .colocated = true,
           .host_silence_ms = 12,
           .rank_label = 13},
      "05 0100 6a 0100000000000000 0200000000000000 0300 0400 0500 0600 0700000000000000"
      "0100 70 08000000 09000000 0a00 0b000000 01 0c000000 0d000000");
  pin(ViewAck{.view = some_view(), .first_missing = 4}, "06" + kView + "0400000000000000");
  pin(Heartbeat{.first_missing = 1,
                .next_to_send = 2,
                .calls = 3,
                .closing = true,
                .accepts_rejoin = false,
                .unanswered = 4},
      "07 0100000000000000 0200000000000000 0300000000000000 01 00 0400000000000000");
  pin(Leave{.status = Status::kPeerLost,
            .first_missing = 1,
            .reason = "r",
            .ranks = {2},
            .reducer = 3,
            .call = 4},
      "08 05 0100000000000000 0100 72 0100 04 0300 0400000000000000");
}

TEST_CASE("a reducer's messages") {
  pin(NewView{.view = some_view()}, "09" + kView);
  pin(Start{.view = some_view(),
            .job_incarnation = 4,
            .session = 5,
            .first_chunk = 6,
            .lanes = 7,
            .local_ranks = 8},
      "0a" + kView + "0400000000000000 0500000000000000 0600000000000000 0700 0800");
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
             .attached = 5},
      "0b 0100000000000000 0200000000000000 0300000000000000 0400000000000000"
      "0200 0102 0100 02 0100 04 0100 80 0100 40 0100 20 05000000");
  pin(GoAway{}, "0c");
}

TEST_CASE("the payload of a fault") {
  CHECK(hex_of(encode_fault({.malformed = {1}, .groups = {{{.chunk = 7}, {0, 2}}}})) ==
        "010002"
        "0100"
        "3300"
        "07" +
            std::string(94, '0') + "010005");
}

TEST_CASE("the messages of allsum status") {
  pin(StatusRequest{}, "0d");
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
               .first_non_finite = {10, {4}},
               .latest_non_finite = {11, {5}}},
      "0f 0100 6a 0100000000000000 0200 0300 0400 0500000000000000 0600000000000000 0700000000000000"
      "0800000000000000 0100 74 0900000000000000 0100 01 0100 02 0100 04 0100 08"
      "0b00 0a00000000000000 0100 10 0b00 0b00000000000000 0100 20");
  pin(RankState{.address = "a",
                .waited_us = 1,
                .recently_waited_us = 2,
                .long_waits = {{.ended_ms_ago = 3, .ms = 4}}},
      "10 0100 61 0100000000000000 0200000000000000 0100 0800 03000000 04000000");
}
