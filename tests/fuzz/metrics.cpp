// A request to the --metrics port, on a reducer with a job whose name also came from the network.
#include "common/base/text.hpp"
#include "server/core/http_pages.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace allsum::fuzz {
namespace {

std::string reply_to(std::string_view request, std::string_view job, bool draining) {
  const auto snapshot = [job] {
    return proto::Snapshot{.jobs = {{{.job = std::string(job), .world_size = 1, .launch = std::string(job)},
                                     {{.global_rank = 0, .observations = {.held_up_us = 1}}}}}};
  };
  return server::answer_http(request, {snapshot, draining});
}

// What a scraper makes of a reply's body, with the text of each label left out.
std::string outline(std::string_view reply) {
  const std::string_view body = reply.substr(reply.find("\r\n\r\n") + 4);
  require(reply.find(cat("\r\nContent-Length: ", body.size(), "\r\n")) != std::string_view::npos,
          "a reply is as long as it says");
  std::string rest;
  bool in_label = false;
  for (size_t i = 0; i < body.size(); ++i) {
    if (body[i] == '"') in_label = !in_label;
    if (!in_label || body[i] == '\n') rest += body[i];
    if (in_label && body[i] == '\\') {
      ++i;
      require(i < body.size() && (body[i] == '"' || body[i] == '\\'), "a label has only valid escapes");
    }
  }
  return rest;
}

}  // namespace

void run(Input input) {
  const bool draining = input.number() % 2 == 1;
  const std::string_view job = text_of(input.piece());
  const std::string_view request = text_of(input.rest());
  const std::string reply = reply_to(request, job, draining);
  require(reply.starts_with("HTTP/1.1 "), "every request is answered");
  require(outline(reply) == outline(reply_to(request, "job", draining)), "a job's name stays in its label");
}

std::vector<Script> seeds() {
  constexpr std::string_view kJob = "a\"} 1\n\\";
  std::vector<Script> scripts;
  for (const std::string_view request : {"GET /metrics?a HTTP/1.1\r\n\r\n", "GET /readyz HTTP/1.0\r\n\r\n"}) {
    scripts.push_back(Script{1, kJob.size()}.raw(bytes_of(kJob)).raw(bytes_of(request)));
  }
  return scripts;
}

}  // namespace allsum::fuzz
