#include "client/cli/status/inquire.hpp"

#include <algorithm>
#include <csignal>
#include <deque>

#include "client/cli/status/snapshot_reader.hpp"
#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/settings.hpp"
#include "common/net/clock.hpp"
#include "common/net/dial.hpp"

namespace allsum::cli {
namespace {

// One reducer, from its name to the end of its answer.
class Interview {
 public:
  Interview(const config::Endpoint& endpoint, const net::Credentials& credentials)
      : dial_(endpoint, credentials, {}), answer_{to_string(endpoint)} {}

  bool over() const { return answer_.snapshot || !answer_.trouble.empty(); }
  Answer& answer() { return answer_; }

  pollfd poll_entry() const {
    if (over()) return {-1, 0, 0};
    if (!channel_) return dial_.poll_entry();
    return {channel_->stream().socket().get(), static_cast<short>(channel_->has_unsent() ? POLLOUT : POLLIN),
            0};
  }

  void advance() {
    if (!channel_ && dial_.advance()) {
      channel_ = dial_.take_channel();
      channel_->send(proto::StatusRequest{});
    }
    if (const auto& failure = dial_.failure()) {
      answer_.trouble = failure->text;
      answer_.refused = failure->status == proto::Status::kRefused;
    }
    if (!channel_) return;
    channel_->flush();
    while (!over()) {
      const auto message = channel_->receive();
      if (!message) break;
      if (std::holds_alternative<proto::ReducerState>(*message)) answer_.began = net::now();
      if (!reader_.take(*message, answer_.snapshot))
        answer_.trouble = "its answer does not follow allsum's protocol";
    }
    if (!over()) answer_.trouble = channel_->stream().error();
  }

 private:
  net::Dial dial_;
  std::optional<net::Channel> channel_;
  SnapshotReader reader_;
  Answer answer_;
};

}  // namespace

net::Credentials credentials_from_environment() {
  return {config::token_from_environment(), config::kSettings.encrypt.read()};
}

std::vector<Answer> inquire(std::span<const config::Endpoint> pool, const net::Credentials& credentials,
                            Duration limit) {
  constexpr int kLookupPollMs = 10;  // a name lookup has no descriptor to wait on
  const Time deadline = net::now() + limit;
  std::deque<Interview> interviews;
  for (const config::Endpoint& endpoint : pool) interviews.emplace_back(endpoint, credentials);

  const auto on_broken_pipe = std::signal(SIGPIPE, SIG_IGN);  // TLS writes without MSG_NOSIGNAL
  std::vector<pollfd> entries(pool.size());
  while (!std::ranges::all_of(interviews, &Interview::over) && net::now() < deadline) {
    std::ranges::transform(interviews, entries.begin(), &Interview::poll_entry);
    poll(entries.data(), entries.size(), kLookupPollMs);
    for (size_t i = 0; i < entries.size(); ++i) {
      if (!interviews[i].over() && (entries[i].fd < 0 || entries[i].revents != 0)) interviews[i].advance();
    }
  }
  (void)std::signal(SIGPIPE, on_broken_pipe);

  std::vector<Answer> answers;
  for (Interview& interview : interviews) {
    if (!interview.over()) interview.answer().trouble = "no answer in " + format_seconds(limit);
    answers.push_back(std::move(interview.answer()));
  }
  return answers;
}

}  // namespace allsum::cli
