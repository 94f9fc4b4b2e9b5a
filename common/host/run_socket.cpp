#include "common/host/run_socket.hpp"

#include <poll.h>

#include <atomic>
#include <cstdlib>

#include "common/base/random.hpp"
#include "common/base/text.hpp"
#include "common/config/settings.hpp"
#include "common/host/abstract_socket.hpp"

namespace allsum::host {
namespace {

// The socket may queue as few as ten datagrams, and all ranks report at once. The wait for room is bounded,
// since the command may have been stopped.
constexpr int kMostTries = 100;
constexpr int kPauseMs = 10;

constinit std::atomic<bool> has_reported_use = false;
constinit std::atomic<bool> has_reported_regrouping = false;
constinit std::atomic<bool> has_lost_peer = false;
constinit std::atomic<bool> has_aborted = false;

void send_to(const std::string& text, RunReport report, int most_tries) {
  const size_t colon = text.find(':');
  if (colon == std::string::npos) return;
  report.key = std::strtoull(&text[colon + 1], nullptr, 10);
  const sockaddr_un address = abstract_address(text.substr(0, colon));
  const net::Fd socket = datagram_socket();
  for (int tries = 1;; ++tries, poll(nullptr, 0, kPauseMs)) {
    const ssize_t sent = sendto(socket.get(), &report, sizeof report, MSG_NOSIGNAL,
                                reinterpret_cast<const sockaddr*>(&address), sizeof address);
    if (sent >= 0 || errno != EAGAIN || tries == most_tries) return;
  }
}

void send_report(const RunReport& report) {
  send_to(config::kSettings.run_socket.text().value_or(""), report, kMostTries);
}

void send_once(std::atomic<bool>& has_sent, RunReport::Kind kind) {
  if (!has_sent && !has_sent.exchange(true)) send_report({.kind = kind});
}

}  // namespace

void report_pool_use() { send_once(has_reported_use, RunReport::kUsesPool); }

void report_regrouping() { send_once(has_reported_regrouping, RunReport::kRegroups); }

void report_generation(uint32_t generation) {
  send_report({.kind = RunReport::kNewGeneration, .generation = generation});
}

void note_lost_peer() { has_lost_peer = true; }

void note_abort() { has_aborted = true; }

void report_creation() {
  const bool follows_abort = has_aborted.exchange(false);
  if (has_lost_peer.exchange(false)) return send_report({.kind = RunReport::kCreationAfterLoss});
  send_report({.kind = follows_abort ? RunReport::kCreationAfterAbort : RunReport::kCreation});
}

void report_usage(const std::string& socket, uint64_t process, const proto::Usage& total) {
  send_to(socket, {.kind = RunReport::kUsage, .process = process, .usage = total}, 1);
}

RunSocket::RunSocket() : socket_(datagram_socket()), name_(cat("allsum-run-", random_id())) {
  if (!claim_name(socket_, name_)) socket_ = {};
}

std::optional<std::string> RunSocket::variable(uint64_t key) const {
  return socket_ ? std::optional(cat(name_, ":", key)) : std::nullopt;
}

std::optional<RunReport> RunSocket::receive() const {
  RunReport report;
  return recv(socket_.get(), &report, sizeof report, 0) == sizeof report ? std::optional(report)
                                                                         : std::nullopt;
}

}  // namespace allsum::host
