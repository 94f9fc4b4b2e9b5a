#include <openssl/sha.h>

#include <array>
#include <stdexcept>

#include "common/base/text.hpp"
#include "common/config/cluster_spec.hpp"
#include "common/config/environment.hpp"

namespace allsum::config {

std::string derived_token(const ClusterSpec& cluster) {
  std::string facts = cat("allsum token 1\n", variable("CLOUD_ML_JOB_ID").value_or(""), "\n");
  for (const auto* hosts : {&cluster.workers, &cluster.reducers}) {
    for (const Endpoint& host : *hosts) facts += to_string(host) + "\n";
  }
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (SHA256(reinterpret_cast<const unsigned char*>(facts.data()), facts.size(), digest.data()) == nullptr)
    throw std::runtime_error("OpenSSL cannot compute SHA-256");
  return to_hex(digest);
}

}  // namespace allsum::config
