#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/time.hpp"
#include "common/net/fd.hpp"

namespace allsum::net {

// MSG_ZEROCOPY sends on one socket. The kernel numbers them from 0, pins their pages, and confirms each when
// it has released them. If it refuses, or reports that it copied anyway, later sends are plain ones.
class ZeroCopy {
 public:
  // Called with what the kernel refused, the error, and what happens instead.
  using Notice = void (*)(const char* what, int error, const char* instead);

  // Ranges can come out of order, and the numbers wrap.
  struct Range {
    uint32_t first;
    uint32_t last;
  };

  // Sends of at least `least_bytes` are zero-copy; 0 means none. The socket must outlive this.
  ZeroCopy(const Fd& socket, size_t least_bytes, Notice notice = nullptr);

  // As sendmsg. If that raises sends(), the bytes must stay as they are until they have been delivered.
  ssize_t send(const msghdr& message);
  // The next range of sends whose pages the kernel has released. It announces them with POLLERR.
  std::optional<Range> take_confirmation();

  // Aborts the connection if any send is unconfirmed, since a closed socket would go on sending from those
  // pages. False if there is none.
  bool recall();
  // After recall(): waits for the packets that the network card has already taken. False at the deadline.
  bool await_return(Time deadline);
  bool is_all_confirmed();

  uint64_t sends() const { return sends_; }
  uint64_t confirmed() const { return confirmed_; }
  bool was_dropped() const { return dropped_; }

 private:
  void refused(const char* what, int error, const char* instead) const;

  int socket_;
  size_t least_bytes_;
  Notice notice_;
  uint64_t sends_ = 0;
  uint64_t confirmed_ = 0;
  bool dropped_ = false;
};

// Takes pinned pages back from sockets that are being abandoned. All are aborted before any is waited for.
class PageRecall {
 public:
  // Pass the socket unless it outlives the wait anyway: the confirmations arrive on it.
  void add(ZeroCopy sends, Fd socket = {}) {
    if (sends.recall()) pending_.emplace_back(sends, std::move(socket));
  }
  // Lets go of the sockets whose pages are back, and says whether all are.
  bool is_done() {
    std::erase_if(pending_, [](auto& each) { return each.first.is_all_confirmed(); });
    return pending_.empty();
  }
  void wait(Time deadline) {
    for (auto& [sends, socket] : std::exchange(pending_, {})) sends.await_return(deadline);
  }

 private:
  std::vector<std::pair<ZeroCopy, Fd>> pending_;
};

}  // namespace allsum::net
