#include "client/nccl/handshake.hpp"

#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/random.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "client/nccl/report.hpp"
#include "common/base/text.hpp"

namespace allsum::nccl {
namespace {

constexpr size_t kMaxStrangers = 64;

void put_address(const net::Address& address, Handle& handle) {
  handle.family = static_cast<uint8_t>(address.storage.ss_family);
  if (handle.family == AF_INET) {
    const auto& v4 = reinterpret_cast<const sockaddr_in&>(address.storage);
    handle.port = v4.sin_port;
    std::memcpy(handle.host.data(), &v4.sin_addr, sizeof v4.sin_addr);
  } else {
    const auto& v6 = reinterpret_cast<const sockaddr_in6&>(address.storage);
    handle.port = v6.sin6_port;
    std::memcpy(handle.host.data(), &v6.sin6_addr, sizeof v6.sin6_addr);
  }
}

// Takes as long wherever they differ.
bool same_secret(const Secret& one, const Secret& other) {
  unsigned difference = 0;
  for (size_t i = 0; i < one.size(); ++i) difference |= one[i] ^ other[i];
  return difference == 0;
}

}  // namespace

Secret random_secret() {
  Secret secret;
  while (getrandom(secret.data(), secret.size(), 0) < 0) {
    if (errno != EINTR) throw std::system_error(errno, std::generic_category(), "cannot get random bytes");
  }
  return secret;
}

Handle Handle::read(const void* bytes) {
  Handle handle;
  std::memcpy(&handle, bytes, sizeof handle);
  if (handle.magic != kMagic) {
    throw Failure(abi::Result::kInvalidUsage,
                  "a peer is not using the allsum plugin; install it on every node and set NCCL_NET=allsum");
  }
  if (handle.version != kVersion) {
    throw Failure(abi::Result::kInvalidUsage,
                  cat("a peer's plugin speaks version ", handle.version, " and this one version ", kVersion,
                      "; install the same release on every node"));
  }
  return handle;
}

net::Address Handle::address(unsigned link) const {
  net::Address address;
  if (family == AF_INET) {
    sockaddr_in v4{.sin_family = AF_INET, .sin_port = port};
    std::memcpy(&v4.sin_addr, host.data(), sizeof v4.sin_addr);
    std::memcpy(&address.storage, &v4, address.size = sizeof v4);
  } else {
    sockaddr_in6 v6{.sin6_family = AF_INET6, .sin6_port = port};
    std::memcpy(&v6.sin6_addr, host.data(), sizeof v6.sin6_addr);
    if (IN6_IS_ADDR_LINKLOCAL(&v6.sin6_addr)) v6.sin6_scope_id = link;
    std::memcpy(&address.storage, &v6, address.size = sizeof v6);
  }
  return address;
}

Listener::Listener(const Device& device, size_t most_sockets, Seconds patience)
    : listener_(net::listen_on(device.address)), most_sockets_(most_sockets), patience_(patience) {
  put_address(net::local_address(listener_), handle_);
  handle_.secret = random_secret();
}

bool Listener::advance() {
  // A bounded number at a time, so that a flood can neither hold NCCL's thread nor use up its descriptors.
  for (size_t i = 0; i < kMaxStrangers; ++i) {
    net::Fd socket = net::accept_from(listener_);
    if (!socket && (errno == EMFILE || errno == ENFILE)) {
      throw std::system_error(errno, std::generic_category(), "cannot accept a connection");
    }
    if (!socket) break;
    callers_.push_back({std::move(socket), Clock::now()});
  }
  for (Caller& caller : callers_) hear(caller);
  std::erase_if(callers_, [&](const Caller& c) { return !c.socket || Clock::now() - c.since > patience_; });
  while (callers_.size() > kMaxStrangers + most_sockets_) callers_.pop_front();
  return !sockets_.empty() && std::ranges::all_of(sockets_, [](const net::Fd& fd) { return bool(fd); });
}

void Listener::hear(Caller& caller) {
  auto* rest = reinterpret_cast<char*>(&caller.hello) + caller.received;
  const ssize_t got = recv(caller.socket.get(), rest, sizeof(Hello) - caller.received, 0);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (got > 0) caller.received += static_cast<size_t>(got);
  if (got > 0 && caller.received < sizeof(Hello)) return;
  net::Fd socket = std::move(caller.socket);
  if (got <= 0 || !admits(caller.hello)) return;
  sockets_.resize(caller.hello.count);
  sockets_[caller.hello.index] = std::move(socket);
}

bool Listener::admits(const Hello& hello) const {
  if (!same_secret(hello.secret, handle_.secret)) return false;
  if (hello.count > most_sockets_ || hello.index >= hello.count) return false;
  return sockets_.empty() || (sockets_.size() == hello.count && !sockets_[hello.index]);
}

Dialer::Dialer(const Device& device, const Handle& handle, size_t first, size_t last, size_t count,
               Seconds limit)
    : address_(handle.address(if_nametoindex(device.name.c_str()))),
      next_hello_{handle.secret, static_cast<uint32_t>(first), static_cast<uint32_t>(count)},
      limit_(limit) {
  for (size_t index = first; index <= last; ++index) {
    net::Fd socket = net::start_connect(address_);
    if (!socket) fail(errno);
    sockets_.push_back(std::move(socket));
  }
}

bool Dialer::advance() {
  for (; greeted_ < sockets_.size(); ++greeted_, ++next_hello_.index) {
    const net::Fd& socket = sockets_[greeted_];
    pollfd connected{socket.get(), POLLOUT, 0};
    if (poll(&connected, 1, 0) <= 0) {
      if (expired()) fail(ETIMEDOUT);
      return false;
    }
    if (const int error = net::connect_error(socket); error != 0) fail(error);
    // A new socket's buffer always has room for it.
    if (send(socket.get(), &next_hello_, sizeof next_hello_, MSG_NOSIGNAL) < 0) fail(errno);
  }
  return true;
}

void Dialer::fail(int error) const {
  const bool ours = error == EMFILE || error == ENFILE || error == EADDRNOTAVAIL;
  throw Failure(ours ? abi::Result::kSystemError : abi::Result::kRemoteError,
                cat("cannot connect to ", net::to_string(address_), ": ", net::error_text(error)));
}

}  // namespace allsum::nccl
