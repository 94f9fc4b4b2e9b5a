#include "server/core/http_pages.hpp"

#include "common/base/text.hpp"
#include "server/core/metrics.hpp"

namespace allsum::server {
namespace {

std::string response(std::string_view status, const std::string& body) {
  return cat("HTTP/1.1 ", status,
             "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ", body.size(),
             "\r\nConnection: close\r\n\r\n", body);
}

}  // namespace

std::string answer_http(std::string_view request, const HttpPages& pages) {
  if (!request.starts_with("GET ")) return response("405 Method Not Allowed", "only GET is served\n");
  const std::string_view path = request.substr(4, request.find_first_of(" ?\r", 4) - 4);
  if (path == "/metrics") return response("200 OK", prometheus_text(pages.snapshot()));
  if (path == "/readyz" && pages.draining) return response("503 Service Unavailable", "shutting down\n");
  if (path == "/healthz" || path == "/readyz") return response("200 OK", "ok\n");
  return response("404 Not Found", "try /metrics, /healthz or /readyz\n");
}

}  // namespace allsum::server
