#include "client/cli/status/query.hpp"

#include <algorithm>
#include <csignal>
#include <deque>
#include <set>

#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/settings.hpp"
#include "common/net/clock.hpp"
#include "common/net/dial.hpp"
#include "common/net/lookup.hpp"

namespace allsum::cli {
namespace {

// Dials one reducer, sends a StatusRequest and reads the reply, without blocking.
class StatusQuery {
 public:
  StatusQuery(size_t entry, const net::Address& address, const net::Credentials& credentials)
      : family(address.storage.ss_family), dial_(address, credentials), reply_{to_string(address), entry} {}

  int family;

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

// An entry of the pool, and a query for each of its addresses.
struct EntryQuery {
  void start_queries(size_t entry, const net::Credentials& credentials) {
    if (!lookup.valid() || !net::is_done(lookup)) return;
    try {
      for (const net::Address& address : lookup.get()) queries.emplace_back(entry, address, credentials);
    } catch (const std::runtime_error& problem) {
      error = problem.what();
    }
    lookup = {};
  }

  // A reducer may listen on one family of addresses only, as at `localhost`. So a family that fails is left
  // out if the other answers.
  bool counts(int family) {
    const auto answers = [](StatusQuery& query) { return query.reply().snapshot || query.reply().refused; };
    const auto answers_here = [&](StatusQuery& query) { return query.family == family && answers(query); };
    return std::ranges::any_of(queries, answers) ? std::ranges::any_of(queries, answers_here)
                                                 : family == queries[0].family;
  }

  net::Lookup lookup;
  std::string error;
  std::deque<StatusQuery> queries;
};

// A reducer that answers at two addresses counts once.
std::vector<StatusReply> collect_replies(std::span<const config::Endpoint> pool,
                                         std::vector<EntryQuery>& entries, const std::string& timed_out) {
  std::vector<StatusReply> replies;
  std::set<proto::ReducerId> seen;
  for (size_t index = 0; index < pool.size(); ++index) {
    EntryQuery& entry = entries[index];
    const size_t first = replies.size();
    if (entry.queries.empty())
      replies.push_back({.entry = index, .error = entry.error.empty() ? timed_out : entry.error});
    for (StatusQuery& query : entry.queries) {
      StatusReply& reply = query.reply();
      if (!query.done()) reply.error = timed_out;
      if (reply.snapshot ? seen.insert(reply.snapshot->reducer.instance).second : entry.counts(query.family))
        replies.push_back(reply);
    }
    std::ranges::sort(std::span(replies).subspan(first), {}, &StatusReply::address);
    if (replies.size() == first + 1) replies.back().address = to_string(pool[index]);
  }
  return replies;
}

}  // namespace

net::Credentials read_credentials(const std::optional<std::string>& token_file) {
  return {
      token_file ? config::read_token_file("--token-file", *token_file) : config::token_from_environment(),
      config::kSettings.encrypt.read()};
}

std::vector<StatusReply> query_status(std::span<const config::Endpoint> pool,
                                      const net::Credentials& credentials, Duration limit) {
  constexpr int kLookupPollMs = 10;  // a name lookup has no descriptor to wait on
  const Time deadline = net::now() + limit;
  std::vector<EntryQuery> entries(pool.size());
  for (size_t index = 0; index < pool.size(); ++index) entries[index].lookup = net::look_up(pool[index]);

  const auto on_broken_pipe = std::signal(SIGPIPE, SIG_IGN);  // TLS's handshake lacks MSG_NOSIGNAL
  while (net::now() < deadline) {
    std::vector<StatusQuery*> open;
    for (size_t index = 0; index < entries.size(); ++index) {
      entries[index].start_queries(index, credentials);
      for (StatusQuery& query : entries[index].queries) {
        if (!query.done()) open.push_back(&query);
      }
    }
    if (open.empty() && std::ranges::none_of(entries, &net::Lookup::valid, &EntryQuery::lookup)) break;
    std::vector<pollfd> sockets(open.size());
    std::ranges::transform(open, sockets.begin(), &StatusQuery::poll_entry);
    poll(sockets.data(), sockets.size(), kLookupPollMs);
    for (size_t i = 0; i < open.size(); ++i) {
      if (sockets[i].fd < 0 || sockets[i].revents != 0) open[i]->advance();
    }
  }
  (void)std::signal(SIGPIPE, on_broken_pipe);
  return collect_replies(pool, entries, "no answer in " + format_seconds(limit));
}

}  // namespace allsum::cli
