// Unix datagram sockets with abstract names. Such a name belongs to the network namespace, and goes with its
// socket, so a crash leaves nothing behind.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <string>

#include "common/net/fd.hpp"

namespace allsum::host {

inline sockaddr_un abstract_address(const std::string& name) {
  sockaddr_un address{AF_UNIX, {}};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

inline net::Fd datagram_socket() {
  return net::Fd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// False, with errno set, if another socket has the name.
inline bool claim_name(const net::Fd& socket, const std::string& name) {
  const sockaddr_un address = abstract_address(name);
  return bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

inline bool is_claimed(const std::string& name) {
  const sockaddr_un address = abstract_address(name);
  return connect(datagram_socket().get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

}  // namespace allsum::host
