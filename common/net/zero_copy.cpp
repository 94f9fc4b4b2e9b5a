#include "common/net/zero_copy.hpp"

#include <netinet/in.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <ctime>
#include <span>
#include <thread>
// After <ctime>, which it needs and does not include.
#include <linux/errqueue.h>

#include "common/net/clock.hpp"
#include "common/net/socket.hpp"

namespace allsum::net {

ZeroCopy::ZeroCopy(const Fd& socket, size_t least_bytes, Notice notice)
    : socket_(socket.get()), least_bytes_(least_bytes), notice_(notice) {
  if (least_bytes_ != 0 && !set_option(socket, SOL_SOCKET, SO_ZEROCOPY, 1)) {
    refused("SO_ZEROCOPY", errno, "sends are copied");
    dropped_ = true;
  }
}

ssize_t ZeroCopy::send(const msghdr& message) {
  size_t bytes = 0;
  for (const iovec& part : std::span(message.msg_iov, message.msg_iovlen)) bytes += part.iov_len;
  if (least_bytes_ != 0 && bytes >= least_bytes_ && !dropped_) {
    const ssize_t result = sendmsg(socket_, &message, MSG_ZEROCOPY | MSG_NOSIGNAL);
    if (result > 0) ++sends_;
    if (result >= 0) return result;
    if (const int error = errno; error == ENOBUFS) {
      // The allowance for pinned pages is used up, and comes back as earlier sends finish.
      refused("to pin more pages", error, "sends beyond `ulimit -l` are copied");
    } else if (error == EFAULT || error == EINVAL || error == EOPNOTSUPP || error == ENOMEM) {
      refused("MSG_ZEROCOPY", error, "sends are copied");
      dropped_ = true;
    } else {
      return result;
    }
  }
  return sendmsg(socket_, &message, MSG_NOSIGNAL);
}

std::optional<ZeroCopy::Range> ZeroCopy::take_confirmation() {
  while (confirmed_ < sends_) {
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(sock_extended_err) + sizeof(sockaddr_in6))> space{};
    msghdr message{.msg_control = space.data(), .msg_controllen = space.size()};
    if (recvmsg(socket_, &message, MSG_ERRQUEUE) < 0) break;
    const cmsghdr* part = CMSG_FIRSTHDR(&message);
    if (part == nullptr) continue;
    sock_extended_err notification{};
    std::memcpy(&notification, CMSG_DATA(part), sizeof notification);
    if (notification.ee_origin != SO_EE_ORIGIN_ZEROCOPY) continue;
    confirmed_ += notification.ee_data - notification.ee_info + 1;
    // On loopback and on cards without scatter-gather the kernel copies anyway, slower than a plain send.
    if ((notification.ee_code & SO_EE_CODE_ZEROCOPY_COPIED) != 0) dropped_ = true;
    return Range{notification.ee_info, notification.ee_data};
  }
  return std::nullopt;
}

bool ZeroCopy::recall() {
  if (is_all_confirmed()) return false;
  // Unlike close(), this empties the send queue and keeps the socket, where the confirmations arrive.
  const sockaddr nowhere{.sa_family = AF_UNSPEC};
  [[maybe_unused]] const int result = connect(socket_, &nowhere, sizeof nowhere);
  return true;
}

bool ZeroCopy::await_return(Time deadline) {
  // This sleeps, since poll() returns at once on a disconnected socket.
  while (!is_all_confirmed() && now() < deadline) std::this_thread::sleep_for(std::chrono::microseconds(200));
  return confirmed_ == sends_;
}

bool ZeroCopy::is_all_confirmed() {
  while (take_confirmation()) {
  }
  return confirmed_ == sends_;
}

void ZeroCopy::refused(const char* what, int error, const char* instead) const {
  if (notice_ != nullptr) notice_(what, error, instead);
}

}  // namespace allsum::net
