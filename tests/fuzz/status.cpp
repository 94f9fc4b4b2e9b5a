// What `allsum status` reads: two rounds of answers from two reducers, through to the text and the JSON.
#include "client/cli/status/summary.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace allsum::fuzz {
namespace {

// An answer is a series of pieces, and an empty one ends it.
cli::StatusReply read_answer(Input& input) {
  cli::StatusReply answer{.address = "a reducer"};
  proto::MessageReader messages;
  cli::SnapshotReader reader;
  bool is_sound = true;
  for (ByteView piece = input.piece(); !piece.empty(); piece = input.piece()) {
    const Bytes frame = resealed_message(piece);
    ByteView bytes = frame;
    while (!bytes.empty() && is_sound && !answer.snapshot) {
      const auto message = messages.filled(pour(bytes, messages.room()));
      is_sound = messages.state() == proto::MessageReader::State::kSound &&
                 (!message || reader.take(*message, answer.snapshot));
    }
  }
  return answer;
}

}  // namespace

void run(Input input) {
  const std::array before{read_answer(input), read_answer(input)};
  const std::array after{read_answer(input), read_answer(input)};
  const cli::PoolSummary summary = cli::summarize(before, after);
  std::string text = to_text(summary);
  std::erase(text, '\n');
  require_one_line(text);
  const std::string json = to_json(summary);
  require_one_line(std::string_view(json).substr(0, json.size() - 1));
}

std::vector<Script> seeds() {
  Script script{};
  const auto add = [&script](const proto::Message& message) {
    const Bytes bytes = encoded(message);
    script.numbers({bytes.size()}).raw(bytes);
  };
  for (const uint64_t time : {1000, 1000, 3000, 3000}) {
    add(proto::ReducerState{.version = "0\x1b", .uptime_ms = time, .sent_bytes = time, .jobs = 1});
    add(proto::JobState{
        "j\xc3\xa9\n", 9, 2, 2, 2, time, time, time, 4, "sum", time, {1}, {0}, {1}, {7}, {1, {0}}, {2, {}}});
    add(proto::RankState{"a:1",
                         0,
                         0,
                         {},
                         0,
                         1,
                         {1, {9, 9, 9, 9, 9, {0, 0, 0, 9}, {'\n'}}, 5, true, {1, {}, 1}, {1, {}, 1}},
                         5});
    add(proto::RankState{"b:1", 5, 900 * time, {{10, 200}, {100, 200}}, 5});
    script.numbers({0});
  }
  return {script};
}

}  // namespace allsum::fuzz
