// NCCL reports a send as done once its proxy has the data, so a program may exit with messages under way.
#pragma once

#include <functional>

namespace allsum::nccl {

// While it lives, an exit of the process calls `flush` until that gives true, for a few seconds at most.
class ExitFlush {
 public:
  explicit ExitFlush(std::function<bool()> flush);
  ExitFlush(const ExitFlush&) = delete;
  ExitFlush& operator=(const ExitFlush&) = delete;
  ~ExitFlush();

 private:
  std::function<bool()> flush_;
};

}  // namespace allsum::nccl
