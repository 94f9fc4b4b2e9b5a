#include "common/net/socket.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cerrno>
#include <climits>
#include <system_error>

namespace allsum::net {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

Fd without_delay(int fd) {
  Fd socket(fd);
  if (socket) set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

Fd open_socket(const Address& address) {
  Fd socket = without_delay(::socket(address.storage.ss_family, SOCK_STREAM | kSocketFlags, 0));
  // Outgoing sockets get it too, since a reducer on this host may be about to bind their port.
  if (socket) set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  return socket;
}

}  // namespace

Fd listen_on(const Address& address) {
  Fd socket = open_socket(address);
  if (socket && address.storage.ss_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (!socket || bind(socket.get(), address.get(), address.size) != 0 || listen(socket.get(), 1 << 16) != 0) {
    const int error = errno;
    throw std::system_error(error, std::generic_category(), "cannot listen on " + to_string(address));
  }
  return socket;
}

std::string every_address() { return Fd(socket(AF_INET6, SOCK_STREAM | kSocketFlags, 0)) ? "::" : "0.0.0.0"; }

Fd accept_from(const Fd& listener) {
  return without_delay(accept4(listener.get(), nullptr, nullptr, kSocketFlags));
}

Fd start_connect(const Address& address) {
  Fd socket = open_socket(address);
  if (socket && connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) return {};
  return socket;
}

int connect_error(const Fd& socket) {
  int error = 0;
  socklen_t size = sizeof error;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size) != 0) return errno;
  if (error != 0) return error;
  // Dialling a local port that nobody listens on can connect a socket to itself.
  return to_endpoint(local_address(socket)) == to_endpoint(peer_address(socket)) ? ECONNREFUSED : 0;
}

Address local_address(const Fd& socket) {
  Address address;
  getsockname(socket.get(), address.get(), &address.size);
  return address;
}

Address peer_address(const Fd& socket) {
  Address address;
  getpeername(socket.get(), address.get(), &address.size);
  return address;
}

bool stays_on_host(const Fd& socket) {
  const Address peer = peer_address(socket);
  return is_loopback(peer) || to_endpoint(peer).host == to_endpoint(local_address(socket)).host;
}

bool is_unacknowledged(const Fd& socket, std::chrono::duration<double> at_least) {
  tcp_info info{};
  socklen_t size = sizeof info;
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return false;
  if (std::chrono::milliseconds(info.tcpi_last_ack_recv) < at_least) return false;
  // A live host with a closed window acknowledges each probe and each retransmission, so retransmissions
  // count only if no acknowledgement has followed the last one.
  return info.tcpi_probes >= 2 ||
         (info.tcpi_retransmits > 0 && info.tcpi_last_ack_recv > info.tcpi_last_data_sent);
}

void keep_retransmitting(const Fd& socket) {
  constexpr int kRtoMaxMs = 44;  // TCP_RTO_MAX_MS, which the headers of the systems that we build on lack
  if (set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, INT_MAX))
    set_option(socket, IPPROTO_TCP, kRtoMaxMs, 4000);
}

bool set_option(const Fd& socket, int level, int option, int value) {
  return setsockopt(socket.get(), level, option, &value, sizeof value) == 0;
}

std::string error_text(int error) {
  return std::generic_category().message(error) + (error == EMFILE ? "; raise `ulimit -n`" : "");
}

}  // namespace allsum::net
