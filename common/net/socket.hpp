// TCP sockets: non-blocking, closed on exec, with Nagle's delay off.
#pragma once

#include <chrono>
#include <string>

#include "common/net/address.hpp"
#include "common/net/fd.hpp"

namespace allsum::net {

// Throws std::system_error, naming the address.
Fd listen_on(const Address& address);
// The host to listen on for all of this machine's addresses, with IPv6 if it has that.
std::string every_address();

// Empty, with errno set, if there is nothing to accept or it cannot be done.
Fd accept_from(const Fd& listener);

// Empty, with errno set, on an immediate failure. Otherwise wait until it is writable and call connect_error.
Fd start_connect(const Address& address);
int connect_error(const Fd& socket);

Address local_address(const Fd& socket);
Address peer_address(const Fd& socket);
// Whether both ends of a connection are on this host.
bool stays_on_host(const Fd& socket);

// Whether the peer's host has left data or probes unacknowledged although they were sent again, and has
// acknowledged nothing for `at_least`. A host's kernel still acknowledges for a process that is stopped or
// does not read.
bool is_unacknowledged(const Fd& socket, std::chrono::duration<double> at_least = {});

// Makes the kernel retransmit to a silent host every few seconds, and never time the connection out. Before
// Linux 6.15 the interval still doubles, up to two minutes.
void keep_retransmitting(const Fd& socket);

// False, with errno set, if the kernel refuses.
bool set_option(const Fd& socket, int level, int option, int value);

std::string error_text(int error);

}  // namespace allsum::net
