#pragma once

#include <memory>

#include "client/nccl/fast_socket/net_comm.hpp"

namespace allsum::nccl {

struct CloseComm {
  void operator()(NetComm* comm) const { close_and_destroy<NetComm>(comm); }
};
using OpenComm = std::unique_ptr<NetComm, CloseComm>;

// `End` is Sender or Receiver.
template <class End>
OpenComm open_connection(std::vector<net::Fd> sockets) {
  OpenComm end(new End(std::move(sockets), Plugin::get().settings));
  end->open();
  return end;
}

}  // namespace allsum::nccl
