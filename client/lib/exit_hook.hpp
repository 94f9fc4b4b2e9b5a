#pragma once

#include <cstdlib>
#include <utility>
#include <vector>

#include "client/lib/group.hpp"
#include "common/config/per_process.hpp"

namespace allsum::client {

// Closes its group if the process exits, so that a slower rank still gets its last results.
class ExitHook {
 public:
  explicit ExitHook(Group& group) : group_(&group) {
    const auto list = exit_list.lock();
    net::initialise_openssl();  // exit hooks run in reverse order, and ours may dial
    if (!list->hooked) list->hooked = std::atexit(close_all) == 0;
    list->groups.push_back(group_);
  }
  ~ExitHook() { std::erase(exit_list.lock()->groups, group_); }

 private:
  struct ExitList {
    std::vector<Group*> groups;
    bool hooked = false;
    bool closed = false;
  };

  static constinit inline config::PerProcess<ExitList> exit_list;

  static void close_all() {
    const auto list = exit_list.lock();
    // A forked child runs its parent's exit hook as well as its own.
    if (std::exchange(list->closed, true)) return;
    // All are told before any is waited for, so that the waits overlap.
    for (Group* group : list->groups) group->begin_exit();
    for (Group* group : list->groups) group->wait_until_stopped();
    size_t communicators = 0;
    for (const Group* group : list->groups) communicators += group->communicators();
    Context::stop_current(communicators);
  }

  Group* group_;
};

}  // namespace allsum::client
