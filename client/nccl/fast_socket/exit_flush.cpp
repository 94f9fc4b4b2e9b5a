#include "client/nccl/fast_socket/exit_flush.hpp"

#include <cstdlib>
#include <thread>
#include <vector>

#include "common/config/per_process.hpp"
#include "common/net/clock.hpp"

namespace allsum::nccl {
namespace {

using namespace std::chrono_literals;

// For what the kernel's buffers cannot take. The peer may never read it, as when the job has failed.
constexpr Duration kLongestFlush = 5s;

struct FlushList {
  std::vector<const std::function<bool()>*> flushes;
  bool hooked = false;
};

constinit config::PerProcess<FlushList> flush_list;

bool flush_each() {
  bool done = true;
  const auto list = flush_list.lock();
  for (const auto* flush : list->flushes) done &= (*flush)();
  return done;
}

void flush_all() {
  const Time deadline = net::now() + kLongestFlush;
  while (!flush_each() && net::now() < deadline) std::this_thread::sleep_for(1ms);
}

}  // namespace

ExitFlush::ExitFlush(std::function<bool()> flush) : flush_(std::move(flush)) {
  const auto list = flush_list.lock();
  // Exit hooks run in reverse order, so this one comes before CUDA's, which frees NCCL's buffers.
  if (!list->hooked) list->hooked = std::atexit(flush_all) == 0;
  list->flushes.push_back(&flush_);
}

ExitFlush::~ExitFlush() { std::erase(flush_list.lock()->flushes, &flush_); }

}  // namespace allsum::nccl
