#include "tests/nccl/driver/socket_faults.hpp"

#include <dlfcn.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <span>
#include <string_view>
// After <ctime>, which it needs and does not include.
#include <linux/errqueue.h>

#include "client/nccl/listener.hpp"

namespace {

using namespace allsum::driver;

std::atomic<int> first_data_socket{-1};

bool fault_is(std::string_view name) {
  static const char* const fault = std::getenv("DRIVER_KERNEL");
  return fault != nullptr && fault == name;
}

template <class Function>
Function* next(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

int fail_with(int error) {
  errno = error;
  return -1;
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved ones

int setsockopt(int fd, int level, int option, const void* value, socklen_t size) noexcept {
  static auto* const real = next<decltype(setsockopt)>("setsockopt");
  if (level == SOL_SOCKET && option == SO_ZEROCOPY && first_data_socket < 0) first_data_socket = fd;
  const bool optional =
      (level == IPPROTO_TCP && (option == TCP_NOTSENT_LOWAT || option == TCP_QUICKACK)) ||
      (level == SOL_SOCKET && (option == SO_ZEROCOPY || option == SO_BUSY_POLL || option == SO_KEEPALIVE));
  if (optional && fault_is("refuse-options")) return fail_with(EPERM);
  // Older kernels let only an administrator busy poll. The tests should count alike on all.
  if (level == SOL_SOCKET && option == SO_BUSY_POLL) return real(fd, level, option, value, size), 0;
  return real(fd, level, option, value, size);
}

ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  static auto* const real = next<decltype(sendmsg)>("sendmsg");
  ++sends_by_this_thread;
  if ((flags & MSG_ZEROCOPY) != 0 && fault_is("refuse-pinning")) return fail_with(ENOBUFS);
  if ((flags & MSG_ZEROCOPY) != 0 && fault_is("refuse-zero-copy")) return fail_with(EFAULT);
  if (first_data_socket_held && fd == first_data_socket) {
    for (const iovec& part : std::span(message->msg_iov, message->msg_iovlen)) bytes_offered += part.iov_len;
    first_data_socket_held.wait(true);
  }
  if (!fault_is("trickle")) {
    const ssize_t result = real(fd, message, flags);
    if (result > 0) bytes_offered += static_cast<size_t>(result);
    return result;
  }
  for (iovec part : std::span(message->msg_iov, message->msg_iovlen)) {
    if (part.iov_len == 0) continue;
    part.iov_len = part.iov_len / 3 + 1;
    const msghdr shorter{.msg_iov = &part, .msg_iovlen = 1};
    return real(fd, &shorter, flags);
  }
  return 0;
}

ssize_t send(int fd, const void* data, size_t bytes, int flags) {
  static auto* const real = next<decltype(send)>("send");
  ++sends_by_this_thread;
  // A hello always fits in its new socket.
  const bool shorten = fault_is("trickle") && bytes != sizeof(allsum::nccl::Hello);
  return real(fd, data, shorten ? bytes / 3 + 1 : bytes, flags);
}

ssize_t recvmsg(int fd, msghdr* message, int flags) {
  static auto* const real = next<decltype(recvmsg)>("recvmsg");
  if ((flags & MSG_ERRQUEUE) == 0) return real(fd, message, flags);
  if (notifications_held) return fail_with(EAGAIN);
  const ssize_t result = real(fd, message, flags);
  if (result >= 0 && fault_is("true-zero-copy")) {
    reinterpret_cast<sock_extended_err*>(CMSG_DATA(CMSG_FIRSTHDR(message)))->ee_code = 0;
  }
  return result;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility pop
