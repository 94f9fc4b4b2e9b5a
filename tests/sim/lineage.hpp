#pragma once

#include <map>

#include "client/lib/core/regrouping.hpp"

namespace allsum::sim {

// Every generation that any worker has begun to form, seen from outside. It throws Violation when the workers
// disagree on one, or when two go on side by side.
class Lineage {
 public:
  using Id = uint64_t;  // a generation's `attempt`, which is 0 for the first

  // `first_step` is where the member takes up the program.
  void on_forming(Id from, Id to, const client::Change& change, size_t first_step);
  // What a joiner would be told along with the state.
  size_t first_step_of(Id id) const { return generations_.at(id).first_step; }
  void on_result(Id id, size_t call, uint64_t digest);

 private:
  struct Generation {
    Id parent = 0;
    client::Change change;
    size_t first_step = 0;
    std::vector<uint64_t> digests;
  };

  bool descends(Id later, Id earlier) const;

  std::map<Id, Generation> generations_ = {{0, {}}};
};

}  // namespace allsum::sim
