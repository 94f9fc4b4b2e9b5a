#include "tests/sim/lineage.hpp"

#include "common/base/text.hpp"
#include "tests/sim/coverage.hpp"

namespace allsum::sim {

void Lineage::on_forming(Id from, Id to, const client::Change& change, size_t first_step) {
  const Generation& known = generations_.try_emplace(to, Generation{from, change, first_step}).first->second;
  if (known.parent != from || known.change != change || known.first_step != first_step)
    throw Violation("the members of a generation disagree on how it came about");
}

void Lineage::on_result(Id id, size_t call, uint64_t digest) {
  for (const auto& [other, generation] : generations_) {
    if (!generation.digests.empty() && !descends(id, other) && !descends(other, id))
      throw Violation("two jobs: calls have returned on both sides of a split");
  }
  std::vector<uint64_t>& digests = generations_.at(id).digests;
  if (call > digests.size()) digests.push_back(digest);
  if (digests[call - 1] != digest)
    throw Violation(cat("wrong result: the ranks got different bits in call ", call));
}

bool Lineage::descends(Id later, Id earlier) const {
  while (later != earlier && later != 0) later = generations_.at(later).parent;
  return later == earlier;
}

}  // namespace allsum::sim
