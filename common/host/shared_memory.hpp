// Memory that processes of one host share. It has no name, so a crash leaves nothing behind, and the size of
// /dev/shm does not limit it. Everything here throws std::system_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "common/net/fd.hpp"

namespace allsum::host {

// Zero bytes, whose pages are allocated as they are first used.
net::Fd create_memory(size_t bytes);

struct Unmap {
  size_t bytes = 0;
  void operator()(std::byte* start) const;
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

// A forked child does not inherit it.
Mapping map_memory(const net::Fd& memory, size_t bytes);

// Passes descriptors between processes of one user. Neither side ever waits for the other.
class Mailbox {
 public:
  // `number` must be unique on this host.
  explicit Mailbox(uint64_t number);

  void send(const net::Fd& descriptor, uint64_t to_number) const;
  // One that has been sent already.
  net::Fd take() const;

 private:
  net::Fd socket_;
};

}  // namespace allsum::host
