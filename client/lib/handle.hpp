#pragma once

#include "client/lib/core/regrouping.hpp"
#include "client/lib/exit_hook.hpp"
#include "client/lib/group.hpp"
#include "common/config/per_process.hpp"

struct allsum_comm : allsum::client::Group {
  using Group::Group;

  bool is_inherited() const { return forks != allsum::config::fork_generation(); }

  allsum::client::Change change;
  uint64_t forks = allsum::config::fork_generation();
  allsum::client::ExitHook exit_hook{*this};
};
