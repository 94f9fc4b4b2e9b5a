#include "server/core/metrics.hpp"

#include <algorithm>
#include <map>

#include "common/base/text.hpp"

namespace allsum::server {
namespace {

std::string heading(std::string_view name, std::string_view help) {
  return cat("# HELP ", name, " ", help, "\n# TYPE ", name,
             name.ends_with("_total") ? " counter\n" : " gauge\n");
}

std::string metric(std::string_view name, std::string_view help, uint64_t value) {
  return cat(heading(name, help), name, " ", value, "\n");
}

// A label's value. The second pass escapes the backslashes that the first has made.
std::string label(std::string_view text) { return quote(printable(text)); }

std::string response(std::string_view status, const std::string& body) {
  return cat("HTTP/1.1 ", status,
             "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ", body.size(),
             "\r\nConnection: close\r\n\r\n", body);
}

std::string seconds(uint64_t microseconds) {
  return cat(microseconds / 1'000'000, ".", cat(1'000'000 + microseconds % 1'000'000).substr(1));
}

// The samples of one metric.
class Family {
 public:
  Family(std::string_view name, std::string_view help) : name_(name), text_(heading(name, help)) {}

  void add(const std::string& labels, const std::string& value) {
    text_ += cat(name_, "{", labels, "} ", value, "\n");
  }
  const std::string& text() const { return text_; }

 private:
  std::string_view name_;
  std::string text_;
};

std::string job_metrics(const std::vector<proto::Snapshot::Job>& jobs) {
  Family ranks("allsum_job_ranks", "Ranks that are connected, by communicator.");
  Family world_size("allsum_job_world_size", "Ranks that the job has.");
  Family reducers_out("allsum_job_reducers_out", "Reducers of its pool that the job is running without.");
  Family bytes("allsum_job_result_bytes_total", "The size of the job's results from this reducer.");
  Family stalled("allsum_job_stalled_seconds", "The age of the oldest chunk that only some ranks have sent.");
  Family waits("allsum_rank_wait_seconds_total", "How long the other ranks have waited for this one.");
  Family awaited("allsum_rank_awaited", "1 for a rank that has held up a chunk for a second or more.");
  Family non_finite("allsum_rank_first_non_finite_call",
                    "For the ranks that sent the job's first NaN or Inf, the number of that call.");

  // A series must not appear twice, so of jobs with one name only the newest, which comes last, is shown.
  std::map<std::string, const proto::Snapshot::Job*> newest;
  for (const proto::Snapshot::Job& job : jobs) newest["name=" + label(job.state.job)] = &job;
  for (const auto& entry : newest) {
    const std::string& name = entry.first;
    const proto::Snapshot::Job* job = entry.second;
    const proto::JobState& state = job->state;
    const auto of_rank = [&name](size_t rank) { return cat(name, ",rank=\"", rank, "\""); };
    size_t connected = 0;
    for (uint16_t rank = 0; rank < state.world_size; ++rank) {
      connected += !job->ranks[rank].address.empty() && !state.silent.contains(rank) ? 1 : 0;
      waits.add(of_rank(rank), seconds(job->ranks[rank].waited_us));
    }
    ranks.add(name, cat(connected));
    world_size.add(name, cat(state.world_size));
    reducers_out.add(name, cat(state.pool_size - state.reducers_in_use));
    bytes.add(name, cat(state.result_bytes));
    stalled.add(name, seconds(state.open_ms * 1000));
    if (state.open_ms >= 1000) {
      for (const uint16_t rank : state.awaited) awaited.add(of_rank(rank), "1");
    }
    for (const uint16_t rank : state.first_non_finite.ranks)
      non_finite.add(of_rank(rank), cat(state.first_non_finite.call));
  }
  return cat(ranks.text(), world_size.text(), reducers_out.text(), bytes.text(), stalled.text(), waits.text(),
             awaited.text(), non_finite.text());
}

std::string metrics_page(const proto::Snapshot& snapshot) {
  const proto::ReducerState& state = snapshot.reducer;
  Family build("allsum_build_info", "1, with the reducer's version.");
  build.add("version=" + label(state.version), "1");
  return cat(build.text(), metric("allsum_uptime_seconds", "Since the start.", state.uptime_ms / 1000),
             metric("allsum_received_bytes_total", "Payload from workers.", state.received_bytes),
             metric("allsum_sent_bytes_total", "Payload to workers.", state.sent_bytes),
             metric("allsum_chunks_total", "Chunks answered.", state.chunks),
             metric("allsum_calls_total", "Calls that jobs have made while using this reducer.", state.calls),
             metric("allsum_jobs", "Jobs being served or forming.", state.jobs),
             metric("allsum_memory_reserved_bytes", "Memory set aside for jobs.", state.memory_reserved),
             metric("allsum_memory_limit_bytes", "The value of --memory.", state.memory_limit),
             metric("allsum_view_changes_total", "Failovers and returns: times a job changed its reducers.",
                    state.view_changes),
             metric("allsum_refusals_total", "Connections turned away.", state.refusals),
             job_metrics(snapshot.jobs));
}

}  // namespace

std::string answer_http(std::string_view request, const Pages& pages) {
  if (!request.starts_with("GET ")) return response("405 Method Not Allowed", "only GET is served\n");
  const std::string_view path = request.substr(4, request.find_first_of(" ?\r", 4) - 4);
  if (path == "/metrics") return response("200 OK", metrics_page(pages.snapshot()));
  if (path == "/readyz" && pages.draining) return response("503 Service Unavailable", "shutting down\n");
  if (path == "/healthz" || path == "/readyz") return response("200 OK", "ok\n");
  return response("404 Not Found", "try /metrics, /healthz or /readyz\n");
}

}  // namespace allsum::server
