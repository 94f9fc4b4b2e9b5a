// What `allsum run` hears from its program: whether and how fast it uses the pool, and whether it outlives a
// rank. The command names a socket in ALLSUM_RUN_SOCKET, and processes send datagrams there.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/net/fd.hpp"
#include "proto/usage.hpp"

namespace allsum::host {

// These do nothing outside `allsum run`. The first two are cheap after their first call.
void report_pool_use();
void report_regrouping();                     // this process shrinks, regroups or joins
void report_generation(uint32_t generation);  // 0 for one after this process's last
// Some programs go on by creating a new communicator, so its report says what became of the last one.
void note_lost_peer();
void note_abort();
void report_creation();
// For the library's own threads, which must neither wait nor read the environment. `socket` is the value of
// ALLSUM_RUN_SOCKET. Each report replaces the process's last, and is dropped if there is no room.
void report_usage(const std::string& socket, uint64_t process, const proto::Usage& total);

struct RunReport {
  enum Kind : uint32_t {
    kUsesPool,
    kRegroups,
    kNewGeneration,
    kCreation,
    kCreationAfterLoss,
    kCreationAfterAbort,
    kUsage,
  };

  uint64_t key = 0;
  Kind kind = kUsesPool;
  uint32_t generation = 0;  // for kNewGeneration
  uint64_t process = 0;     // these two for kUsage
  proto::Usage usage;
};

class RunSocket {
 public:
  RunSocket();

  // The value of ALLSUM_RUN_SOCKET for processes whose reports are to carry `key`; nothing if the kernel gave
  // no socket. Any user can send to the socket, so a key must be hard to guess.
  std::optional<std::string> variable(uint64_t key) const;
  int descriptor() const { return socket_.get(); }  // -1 without a socket
  std::optional<RunReport> receive() const;         // does not wait

 private:
  net::Fd socket_;
  std::string name_;
};

}  // namespace allsum::host
