// A name for a job that the user has not named. Reducers sum the ranks that bring the same name, so it must
// be equal on all ranks of one launch and differ between launches. docs/settings.md has the rules.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace allsum::config {

// A readable label, and a digest of the facts that the label leaves out.
class JobName {
 public:
  // `root` stands for "/" when the files that identify a host or a pod are read.
  explicit JobName(std::string label, std::filesystem::path root = "/");

  // Every rank of the launch must add the same facts in the same order.
  void add(std::string_view key, std::string_view value);
  // Adds nothing if the variable is unset.
  void add_variable(const char* name);
  // For a launch whose ranks all share one loopback interface.
  void add_this_host();
  // Adds what `host`, a name or an address, is relative to: this host, or the pod's Kubernetes namespace.
  void add_scope_of(std::string_view host);

  const std::string& label() const { return label_; }
  // At most 200 bytes.
  std::string text() const;

 private:
  std::string label_;
  std::filesystem::path root_;
  std::optional<std::string> host_;
  std::string facts_;
};

}  // namespace allsum::config
