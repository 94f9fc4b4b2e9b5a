#include "client/nccl/handle.hpp"

#include <netinet/in.h>
#include <sys/random.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "client/nccl/report.hpp"
#include "common/base/text.hpp"

namespace allsum::nccl {

Secret random_secret() {
  Secret secret;
  while (getrandom(secret.data(), secret.size(), 0) < 0) {
    if (errno != EINTR) throw std::system_error(errno, std::generic_category(), "cannot get random bytes");
  }
  return secret;
}

Handle Handle::read(const void* bytes) {
  Handle handle;
  std::memcpy(&handle, bytes, sizeof handle);
  if (handle.magic != kMagic) {
    throw NcclError(
        abi::Result::kInvalidUsage,
        "a peer is not using the allsum plugin; install it on every node and set NCCL_NET=allsum");
  }
  if (handle.version != kVersion) {
    throw NcclError(abi::Result::kInvalidUsage,
                    cat("a peer's plugin speaks version ", handle.version, " and this one version ", kVersion,
                        "; install the same release on every node"));
  }
  return handle;
}

net::Address Handle::address(unsigned scope_id) const {
  net::Address address;
  if (family == AF_INET) {
    sockaddr_in v4{.sin_family = AF_INET, .sin_port = port};
    std::memcpy(&v4.sin_addr, host.data(), sizeof v4.sin_addr);
    std::memcpy(&address.storage, &v4, address.size = sizeof v4);
  } else {
    sockaddr_in6 v6{.sin6_family = AF_INET6, .sin6_port = port};
    std::memcpy(&v6.sin6_addr, host.data(), sizeof v6.sin6_addr);
    if (IN6_IS_ADDR_LINKLOCAL(&v6.sin6_addr)) v6.sin6_scope_id = scope_id;
    std::memcpy(&address.storage, &v6, address.size = sizeof v6);
  }
  return address;
}

}  // namespace allsum::nccl
