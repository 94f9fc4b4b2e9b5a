#include "client/cli/status/query.hpp"

#include <algorithm>
#include <csignal>
#include <deque>

#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/settings.hpp"
#include "common/net/clock.hpp"
#include "common/net/dial.hpp"

namespace allsum::cli {
namespace {

// Dials one reducer, sends a StatusRequest and reads the reply, without blocking.
class StatusQuery {
 public:
  StatusQuery(const config::Endpoint& endpoint, const net::Credentials& credentials)
      : dial_(endpoint, credentials, {}), reply_{to_string(endpoint)} {}

  bool done() const { return reply_.snapshot || !reply_.error.empty(); }
  StatusReply& reply() { return reply_; }

  pollfd poll_entry() const {
    if (done()) return {-1, 0, 0};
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
      reply_.error = failure->text;
      reply_.refused = failure->status == proto::Status::kRefused;
    }
    if (!channel_) return;
    channel_->flush();
    while (!done()) {
      const auto message = channel_->receive();
      if (!message) break;
      if (std::holds_alternative<proto::ReducerState>(*message)) reply_.began = net::now();
      if (!reader_.take(*message, reply_.snapshot))
        reply_.error = "its answer does not follow allsum's protocol";
    }
    if (!done()) reply_.error = channel_->stream().error();
  }

 private:
  net::Dial dial_;
  std::optional<net::Channel> channel_;
  SnapshotReader reader_;
  StatusReply reply_;
};

}  // namespace

net::Credentials credentials_from_environment() {
  return {config::token_from_environment(), config::kSettings.encrypt.read()};
}

std::vector<StatusReply> query_status(std::span<const config::Endpoint> pool,
                                      const net::Credentials& credentials, Duration limit) {
  constexpr int kLookupPollMs = 10;  // a name lookup has no descriptor to wait on
  const Time deadline = net::now() + limit;
  std::deque<StatusQuery> queries;
  for (const config::Endpoint& endpoint : pool) queries.emplace_back(endpoint, credentials);

  const auto on_broken_pipe = std::signal(SIGPIPE, SIG_IGN);  // TLS writes without MSG_NOSIGNAL
  std::vector<pollfd> entries(pool.size());
  while (!std::ranges::all_of(queries, &StatusQuery::done) && net::now() < deadline) {
    std::ranges::transform(queries, entries.begin(), &StatusQuery::poll_entry);
    poll(entries.data(), entries.size(), kLookupPollMs);
    for (size_t i = 0; i < entries.size(); ++i) {
      if (!queries[i].done() && (entries[i].fd < 0 || entries[i].revents != 0)) queries[i].advance();
    }
  }
  (void)std::signal(SIGPIPE, on_broken_pipe);

  std::vector<StatusReply> replies;
  for (StatusQuery& query : queries) {
    if (!query.done()) query.reply().error = "no answer in " + format_seconds(limit);
    replies.push_back(std::move(query.reply()));
  }
  return replies;
}

}  // namespace allsum::cli
