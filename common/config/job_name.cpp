#include "common/config/job_name.hpp"

#include <arpa/inet.h>
#include <endian.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstring>
#include <fstream>
#include <utility>

#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/values.hpp"
#include "proto/checksum.hpp"

namespace allsum::config {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxLabel = 150;
constexpr size_t kMaxHostLabel = 32;

// In lower case, without IPv6's brackets and zone or a name's final dot.
std::string bare(std::string_view host) {
  if (host.starts_with('[')) host.remove_prefix(1);
  host = host.substr(0, host.find_first_of("%]"));
  if (host.ends_with('.')) host.remove_suffix(1);
  return lower_case(host);
}

// An IPv4 address, in any spelling that the resolver takes, comes back mapped into IPv6.
std::optional<in6_addr> numeric_address(const std::string& host) {
  in6_addr address{};
  if (inet_pton(AF_INET6, host.c_str(), &address) == 1) return address;
  in_addr v4{};
  if (inet_aton(host.c_str(), &v4) == 0) return std::nullopt;
  address.s6_addr[10] = address.s6_addr[11] = 0xff;
  std::memcpy(&address.s6_addr[12], &v4, sizeof v4);
  return address;
}

// Decided from the text without resolving it, because a host often resolves its own real name to 127.0.1.1.
bool is_loopback(const std::string& name) {
  if (const auto address = numeric_address(name)) {
    // Linux connects an unspecified address to loopback.
    if (IN6_IS_ADDR_V4MAPPED(&*address)) return address->s6_addr[12] == 127 || address->s6_addr32[3] == 0;
    return IN6_IS_ADDR_LOOPBACK(&*address) || IN6_IS_ADDR_UNSPECIFIED(&*address);
  }
  const std::string first = name.substr(0, name.find('.'));
  return first == "localhost" || first == "localhost4" || first == "localhost6" || first == "ip6-localhost" ||
         first == "ip6-loopback" || name.ends_with(".localhost");
}

std::string first_word(const fs::path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

// The pod's namespace, or empty outside Kubernetes. A pod with no service account shows it only in its DNS
// search domain, NAMESPACE.svc.DOMAIN.
std::string kubernetes_namespace(const fs::path& root) {
  std::string word = first_word(root / "var/run/secrets/kubernetes.io/serviceaccount/namespace");
  if (!word.empty()) return word;
  for (std::ifstream file(root / "etc/resolv.conf"); file >> word;) {
    if (const size_t end = word.find(".svc."); end != std::string::npos) return word.substr(0, end);
  }
  return {};
}

}  // namespace

JobName::JobName(std::string label, fs::path root) : label_(std::move(label)), root_(std::move(root)) {}

void JobName::add(std::string_view key, std::string_view value) { facts_ += cat(key, "=", value, "\n"); }

void JobName::add_variable(const char* name) {
  if (const auto value = variable(name)) add(name, *value);
}

// No single fact identifies a host: cloned VMs share a host name, containers share a boot id, and the first
// network namespace has the same number on all hosts.
void JobName::add_this_host() {
  if (host_) return;
  utsname system{};
  uname(&system);
  host_ = system.nodename;
  add("host", *host_);
  add("boot", first_word(root_ / "proc/sys/kernel/random/boot_id"));
  struct stat network{};
  if (stat((root_ / "proc/self/ns/net").c_str(), &network) == 0) add("network", cat(network.st_ino));
  add("user", cat(getuid()));
}

void JobName::add_scope_of(std::string_view host) {
  const std::string name = bare(host);
  if (is_loopback(name)) {
    add_this_host();
    return;
  }
  // An address or a service's full name is the same in all namespaces, so the job may span several.
  if (numeric_address(name) || (name + ".").find(".svc.") != std::string::npos) return;
  if (const std::string space = kubernetes_namespace(root_); !space.empty()) add("namespace", space);
}

std::string JobName::text() const {
  if (facts_.empty() && label_.size() <= kMaxLabel) return label_;
  const uint64_t digest = htobe64(proto::digest(cat(label_, "\n", facts_)));
  return cat(label_.substr(0, kMaxLabel), host_ ? "@" + host_->substr(0, kMaxHostLabel) : "", "-",
             to_hex(std::bit_cast<std::array<uint8_t, 8>>(digest)));
}

}  // namespace allsum::config
