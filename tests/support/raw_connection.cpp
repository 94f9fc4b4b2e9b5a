#include "tests/support/raw_connection.hpp"

#include <poll.h>

#include <array>
#include <stdexcept>

namespace allsum::test {
namespace {

void await_event(const net::Fd& socket, short event) {
  pollfd entry{socket.get(), event, 0};
  if (!socket || poll(&entry, 1, 60'000) != 1) throw std::runtime_error("gave up waiting for a socket");
}

void await_more(const net::Stream& stream) {
  if (stream.failed()) throw std::runtime_error(stream.error());
  await_event(stream.socket(), POLLIN);
}

net::Fd next_connection(const net::Fd& listener) {
  await_event(listener, POLLIN);
  return net::accept_from(listener);
}

}  // namespace

net::Address address_of(const std::string& text) {
  return net::resolve(config::parse_endpoint("address", text)).front();
}

RawConnection::RawConnection(const std::string& address) : channel_(net::start_connect(address_of(address))) {
  await_event(channel_.stream().socket(), POLLOUT);
}

RawConnection::RawConnection(const net::Fd& listener) : channel_(next_connection(listener)) {}

void RawConnection::shake_hands() {
  while (!handshake_.advance(channel_)) await_more(channel_.stream());
}

void RawConnection::send_bytes(std::string_view bytes) {
  while (!bytes.empty() && !channel_.stream().failed()) {
    await_event(channel_.stream().socket(), POLLOUT);
    const iovec part{const_cast<char*>(bytes.data()), bytes.size()};
    bytes.remove_prefix(channel_.stream().write({&part, 1}));
  }
}

proto::Message RawConnection::next() {
  for (;;) {
    if (auto message = channel_.receive()) return *message;
    await_more(channel_.stream());
  }
}

std::string RawConnection::await_close() {
  std::string received;
  for (std::array<char, 4096> block{}; !channel_.stream().failed();) {
    await_more(channel_.stream());
    received.append(block.data(), channel_.stream().read(std::as_writable_bytes(std::span(block))));
  }
  return received;
}

void RawConnection::read_exactly(std::span<std::byte> into) {
  for (; !into.empty(); into = into.subspan(channel_.stream().read(into))) await_more(channel_.stream());
}

}  // namespace allsum::test
