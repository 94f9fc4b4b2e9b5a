// Reads and writes on non-blocking sockets.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <span>
#include <system_error>

namespace allsum::nccl {

// The bytes that send or recv moved; 0 if it would block. Throws std::system_error on an error or EOF.
inline size_t bytes_moved(ssize_t result) {
  if (result > 0) return static_cast<size_t>(result);
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  throw std::system_error(result == 0 ? ECONNRESET : errno, std::generic_category());
}

// A header and its payload for one system call, less the first `written` bytes of the two.
template <class Header>
std::array<iovec, 2> rest_of(const Header& header, std::span<const std::byte> payload, size_t written) {
  const auto head = std::as_bytes(std::span(&header, 1)).subspan(std::min(written, sizeof header));
  const auto body = payload.subspan(written - std::min(written, sizeof header));
  return {{{const_cast<std::byte*>(head.data()), head.size()},
           {const_cast<std::byte*>(body.data()), body.size()}}};
}

}  // namespace allsum::nccl
