#include "common/host/shared_memory.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "common/base/text.hpp"
#include "common/host/abstract_socket.hpp"
#include "common/net/socket.hpp"

namespace allsum::host {
namespace {

void check(bool has_worked, const char* what) {
  if (!has_worked) throw std::system_error(errno, std::generic_category(), what);
}

std::string mailbox_name(uint64_t number) { return cat("allsum-memory-", number); }

// An empty datagram, with room for its sender's credentials and one descriptor.
struct Letter {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred)) + CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_control = control.data(), .msg_controllen = control.size()};
};

}  // namespace

net::Fd create_memory(size_t bytes) {
  // Past this limit ftruncate would end the process with a signal.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes)
    throw std::system_error(EFBIG, std::generic_category(),
                            cat("`ulimit -f` is below ", format_bytes(bytes)));
  net::Fd memory(memfd_create("allsum", MFD_CLOEXEC));
  check(memory && ftruncate(memory.get(), static_cast<off_t>(bytes)) == 0, "cannot create shared memory");
  return memory;
}

void Unmap::operator()(std::byte* start) const { munmap(start, bytes); }

Mapping map_memory(const net::Fd& memory, size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  check(start != MAP_FAILED, "cannot map shared memory");
  madvise(start, bytes, MADV_DONTFORK);
  return Mapping(static_cast<std::byte*>(start), {bytes});
}

Mailbox::Mailbox(uint64_t number) : socket_(datagram_socket()) {
  check(socket_ && net::set_option(socket_, SOL_SOCKET, SO_PASSCRED, 1) &&
            claim_name(socket_, mailbox_name(number)),
        "cannot open a Unix socket");
}

void Mailbox::send(const net::Fd& descriptor, uint64_t to_number) const {
  sockaddr_un address = abstract_address(mailbox_name(to_number));
  Letter letter;
  letter.message.msg_name = &address;
  letter.message.msg_namelen = sizeof address;
  letter.message.msg_controllen = CMSG_SPACE(sizeof(int));
  cmsghdr* part = CMSG_FIRSTHDR(&letter.message);
  *part = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int number = descriptor.get();
  std::memcpy(CMSG_DATA(part), &number, sizeof number);
  check(sendmsg(socket_.get(), &letter.message, MSG_NOSIGNAL) == 0,
        "cannot reach another rank's Unix socket");
}

// An abstract socket has no file permissions, so the sender's user has to be checked.
net::Fd Mailbox::take() const {
  while (true) {
    Letter letter;
    check(recvmsg(socket_.get(), &letter.message, MSG_CMSG_CLOEXEC) >= 0,
          "no shared memory came from this user");
    ucred sender{.uid = static_cast<uid_t>(-1)};
    net::Fd descriptor;
    for (cmsghdr* part = CMSG_FIRSTHDR(&letter.message); part != nullptr;
         part = CMSG_NXTHDR(&letter.message, part)) {
      if (part->cmsg_type == SCM_CREDENTIALS) std::memcpy(&sender, CMSG_DATA(part), sizeof sender);
      for (size_t at = 0; part->cmsg_type == SCM_RIGHTS && CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
        int number = -1;
        std::memcpy(&number, CMSG_DATA(part) + at, sizeof number);
        descriptor = net::Fd(number);
      }
    }
    if (descriptor && sender.uid == getuid()) return descriptor;
  }
}

}  // namespace allsum::host
