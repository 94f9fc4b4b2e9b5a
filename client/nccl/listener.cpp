#include "client/nccl/listener.hpp"

#include <netinet/in.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "client/nccl/report.hpp"
#include "common/base/random.hpp"
#include "common/base/text.hpp"

namespace allsum::nccl {
namespace {

constexpr size_t kMaxPending = 64;

// In constant time, so that timing does not reveal where they differ.
bool same_secret(const Secret& one, const Secret& other) {
  unsigned difference = 0;
  for (size_t i = 0; i < one.size(); ++i) difference |= one[i] ^ other[i];
  return difference == 0;
}

}  // namespace

Handle Handle::read(const void* bytes) {
  Handle handle;
  std::memcpy(&handle, bytes, sizeof handle);
  if (handle.magic != kMagic) {
    throw NcclError(
        abi::Result::kInvalidUsage,
        "a peer is not using the allsum plugin; install it on every node and set NCCL_NET=allsum");
  }
  if (handle.version != kVersion) {
    throw NcclError(abi::Result::kInvalidUsage,
                    cat("a peer's plugin speaks version ", handle.version, " and this one version ", kVersion,
                        "; install the same release on every node"));
  }
  return handle;
}

net::Address Handle::address(unsigned scope_id) const {
  net::Address address;
  if (family == AF_INET) {
    sockaddr_in v4{.sin_family = AF_INET, .sin_port = port};
    std::memcpy(&v4.sin_addr, host.data(), sizeof v4.sin_addr);
    std::memcpy(&address.storage, &v4, address.size = sizeof v4);
  } else {
    sockaddr_in6 v6{.sin6_family = AF_INET6, .sin6_port = port};
    std::memcpy(&v6.sin6_addr, host.data(), sizeof v6.sin6_addr);
    if (IN6_IS_ADDR_LINKLOCAL(&v6.sin6_addr)) v6.sin6_scope_id = scope_id;
    std::memcpy(&address.storage, &v6, address.size = sizeof v6);
  }
  return address;
}

Listener::Listener(const Device& device, size_t most_sockets)
    : listener_(net::listen_on(device.address)), most_sockets_(most_sockets) {
  handle_.family = static_cast<uint8_t>(device.address.storage.ss_family);
  handle_.port = htons(net::to_endpoint(net::local_address(listener_)).port);
  std::ranges::copy(host_bytes(device.address.get()), handle_.host.begin());
  handle_.secret = random_value<Secret>();
}

bool Listener::advance() {
  // Accept a bounded number, so that a flood can neither hold up NCCL's thread nor use up its descriptors.
  for (size_t i = 0; i < kMaxPending; ++i) {
    net::Fd socket = net::accept_from(listener_);
    if (!socket && (errno == EMFILE || errno == ENFILE)) {
      throw std::system_error(errno, std::generic_category(), "cannot accept a connection");
    }
    if (!socket) break;
    pending_.push_back({std::move(socket)});
  }
  for (PendingSocket& pending : pending_) read_hello(pending);
  std::erase_if(pending_, [&](const PendingSocket& c) { return !c.socket; });
  // A silent socket may be a stopped peer's, so it is dropped only to make room.
  while (pending_.size() > kMaxPending + most_sockets_) pending_.pop_front();
  return !sockets_.empty() && std::ranges::all_of(sockets_, [](const net::Fd& fd) { return bool(fd); });
}

void Listener::read_hello(PendingSocket& pending) {
  auto* rest = reinterpret_cast<char*>(&pending.hello) + pending.received;
  const ssize_t got = recv(pending.socket.get(), rest, sizeof(Hello) - pending.received, 0);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (got > 0) pending.received += static_cast<size_t>(got);
  if (got > 0 && pending.received < sizeof(Hello)) return;
  net::Fd socket = std::move(pending.socket);
  if (got <= 0 || !admits(pending.hello)) return;
  sockets_.resize(pending.hello.count);
  sockets_[pending.hello.index] = std::move(socket);
}

bool Listener::admits(const Hello& hello) const {
  if (!same_secret(hello.secret, handle_.secret)) return false;
  if (hello.count > most_sockets_ || hello.index >= hello.count) return false;
  return sockets_.empty() || (sockets_.size() == hello.count && !sockets_[hello.index]);
}

}  // namespace allsum::nccl
