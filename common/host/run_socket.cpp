#include "common/host/run_socket.hpp"

#include <atomic>

#include "common/base/random.hpp"
#include "common/base/text.hpp"
#include "common/config/settings.hpp"
#include "common/host/abstract_socket.hpp"

namespace allsum::host {
namespace {

constinit std::atomic<bool> has_reported_use = false;

}  // namespace

void report_pool_use() {
  if (has_reported_use || has_reported_use.exchange(true)) return;
  const std::optional<std::string> name = config::kSettings.run_socket.text();
  if (!name) return;
  // If the queue is full, others have said the same.
  const sockaddr_un address = abstract_address(*name);
  sendto(datagram_socket().get(), "", 1, MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&address),
         sizeof address);
}

PoolUseWatch::PoolUseWatch() : socket_(datagram_socket()), name_(cat("allsum-run-", random_id())) {
  if (!claim_name(socket_, *name_)) name_.reset();
}

bool PoolUseWatch::is_surely_unused() const {
  char byte = 0;
  return name_ && recv(socket_.get(), &byte, 1, MSG_PEEK) < 0;
}

}  // namespace allsum::host
