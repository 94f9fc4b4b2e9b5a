#include "server/runtime/http.hpp"

#include <array>

#include "common/net/clock.hpp"
#include "common/net/stream.hpp"

namespace allsum::server {
namespace {

constexpr std::chrono::seconds kRequestLimit(5);

}  // namespace

void serve_http(EventLoop& loop, net::Fd socket, const HttpPages& pages) {
  net::Stream stream(std::move(socket));
  Waiter waiter(loop, stream.socket());
  const Time deadline = net::now() + kRequestLimit;

  std::array<char, 8192> request;
  size_t size = 0;
  for (;;) {
    size += stream.read(std::as_writable_bytes(std::span(request).subspan(size)));
    if (std::string_view(request.data(), size).find("\r\n\r\n") != std::string_view::npos) break;
    waiter.readable = false;
    if (size == request.size() || stream.failed() || !waiter.wait(deadline)) return;
  }

  std::string reply = answer_http({request.data(), size}, pages);
  for (size_t sent = 0;;) {
    const iovec rest{&reply[sent], reply.size() - sent};
    sent += stream.write({&rest, 1});
    waiter.writable = false;
    if (sent == reply.size() || stream.failed() || !waiter.wait(deadline)) return;
  }
}

}  // namespace allsum::server
