#include "server/runtime/metrics.hpp"

#include <array>
#include <map>

#include "common/net/clock.hpp"
#include "common/net/stream.hpp"
#include "proto/text.hpp"

namespace allsum::server {
namespace {

using proto::cat;

constexpr std::chrono::seconds kRequestLimit(5);

std::string heading(std::string_view name, std::string_view help) {
  return cat("# HELP ", name, " ", help, "\n# TYPE ", name,
             name.ends_with("_total") ? " counter\n" : " gauge\n");
}

std::string metric(std::string_view name, std::string_view help, uint64_t value) {
  return cat(heading(name, help), name, " ", value, "\n");
}

// A label's value. The second pass escapes the backslashes that the first has made.
std::string label(std::string_view text) { return proto::quote(proto::printable(text)); }

std::string response(std::string_view status, const std::string& body) {
  return cat("HTTP/1.1 ", status,
             "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ", body.size(),
             "\r\nConnection: close\r\n\r\n", body);
}

std::string answer(std::string_view request, const std::function<std::string()>& metrics) {
  if (!request.starts_with("GET ")) return response("405 Method Not Allowed", "only GET is served\n");
  const std::string_view path = request.substr(4, request.find_first_of(" ?\r", 4) - 4);
  if (path == "/metrics") return response("200 OK", metrics());
  if (path == "/healthz") return response("200 OK", "ok\n");
  return response("404 Not Found", "try /metrics or /healthz\n");
}

}  // namespace

std::string metrics_page(const Registry& registry, const Totals& totals) {
  std::string page =
      metric("allsum_received_bytes_total", "Payload from workers.", totals.received_bytes) +
      metric("allsum_sent_bytes_total", "Payload to workers.", totals.sent_bytes) +
      metric("allsum_chunks_total", "Chunks answered.", totals.chunks) +
      metric("allsum_jobs", "Jobs being served or forming.", registry.jobs()) +
      metric("allsum_memory_reserved_bytes", "Memory set aside for jobs.",
             registry.budget().reserved_memory()) +
      metric("allsum_memory_limit_bytes", "The value of --memory.", registry.budget().limits().memory) +
      metric("allsum_view_changes_total", "Times a job changed its set of reducers.",
             registry.view_changes()) +
      metric("allsum_refusals_total", "Connections turned away.",
             registry.refusals() + totals.failed_handshakes);

  std::map<std::string, uint64_t> ranks;
  registry.for_each_job([&ranks](const Job& job) {
    uint64_t& count = ranks[label(job.terms().job)];
    for (const Job::Seat& seat : job.seats()) count += seat.presence == Job::Presence::kPresent ? 1 : 0;
  });
  page += heading("allsum_job_ranks", "Ranks that are connected, by communicator.");
  for (const auto& [name, count] : ranks) page += cat("allsum_job_ranks{name=", name, "} ", count, "\n");
  return page;
}

void serve_http(EventLoop& loop, net::Fd socket, const std::function<std::string()>& metrics) {
  net::Stream stream(std::move(socket));
  Waiter waiter(loop, stream.socket());
  const proto::Time deadline = net::now() + kRequestLimit;

  std::array<char, 8192> request;
  size_t size = 0;
  for (;;) {
    size += stream.read(std::as_writable_bytes(std::span(request).subspan(size)));
    if (std::string_view(request.data(), size).find("\r\n\r\n") != std::string_view::npos) break;
    waiter.readable = false;
    if (size == request.size() || stream.failed() || !waiter.wait(deadline)) return;
  }

  std::string reply = answer({request.data(), size}, metrics);
  for (size_t sent = 0;;) {
    const iovec rest{&reply[sent], reply.size() - sent};
    sent += stream.write({&rest, 1});
    waiter.writable = false;
    if (sent == reply.size() || stream.failed() || !waiter.wait(deadline)) return;
  }
}

}  // namespace allsum::server
