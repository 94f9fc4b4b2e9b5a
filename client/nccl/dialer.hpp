// The connecting side: opens sockets to a Listener's handle without blocking.
#pragma once

#include <vector>

#include "client/nccl/listener.hpp"

namespace allsum::nccl {

class Dialer {
 public:
  // Opens the sockets from `first` up to `last`, of `count` in all.
  Dialer(const Device& device, const Handle& handle, size_t first, size_t last, size_t count, Seconds limit);

  // True once every socket has sent its Hello. It does not wait for the listener, whose thread may be busy.
  bool advance();
  bool expired() const { return Clock::now() - started_ > limit_; }
  std::vector<net::Fd>& sockets() { return sockets_; }

 private:
  [[noreturn]] void fail(int error) const;

  net::Address address_;
  Hello next_hello_;
  Seconds limit_;
  Clock::time_point started_ = Clock::now();
  std::vector<net::Fd> sockets_;
  size_t hellos_sent_ = 0;
};

}  // namespace allsum::nccl
