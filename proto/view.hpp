#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "proto/ranks.hpp"

namespace allsum::proto {

// A reducer draws it each time that it starts. Never 0.
using ReducerId = uint64_t;

// Which reducers a job uses, what it sets aside for them, and which ranks it has lost. Every count and set
// only ever grows, and merging takes the larger of each, so all sides end with the same view in whatever
// order they learn of changes. A job starts with an empty one.
struct View {
  // A reducer's lanes last for as long as its entry, the era and the departed ranks are unchanged.
  struct Entry {
    ReducerId reducer = 0;
    uint32_t toggles = 0;  // an even number while it is in use
    uint32_t retries = 0;  // times that its lanes were opened afresh while it stayed in use
    bool is_in_use() const { return toggles % 2 == 0; }
    bool operator==(const Entry&) const = default;
    static auto fields(auto& m) { return std::tie(m.reducer, m.toggles, m.retries); }
  };

  // How the calls from some number on are cut. Earlier ones keep the cuts that they had.
  struct Resize {
    uint32_t count = 0;  // of resizes so far; the first comes with the first reducers
    uint64_t from_call = 0;
    uint32_t chunk_bytes = 0;  // the largest
    uint16_t shares = 1;       // see CallLayout
    auto operator<=>(const Resize&) const = default;
    static auto fields(auto& m) { return std::tie(m.count, m.from_call, m.chunk_bytes, m.shares); }
  };

  std::vector<Entry> entries;  // in the order of their ids
  uint16_t lanes = 1;          // that the job asks of each reducer
  uint32_t window = 1;         // in chunks
  Resize resize;               // the latest
  uint32_t era = 0;            // counts compactions; the entries of a later era replace those of an earlier
  Ranks departed;              // the ranks that the others go on without
  Ranks ended;                 // those of them that are known not to go on elsewhere
  static auto fields(auto& m) {
    return std::tie(m.entries, m.lanes, m.window, m.resize, m.era, m.departed, m.ended);
  }

  // All of `reducers` in use.
  static View of(std::span<const ReducerId> reducers);
  bool operator==(const View&) const = default;

  // A reducer that the view lacks is out of use.
  Entry entry(ReducerId reducer) const;
  bool uses(ReducerId reducer) const { return entry(reducer).is_in_use(); }
  size_t in_use() const;
  // False if a reducer has gone into use or out of it in between.
  bool has_toggles_of(const View& earlier) const;
  bool keeps_lanes_of(const View& earlier, ReducerId reducer) const {
    return era == earlier.era && departed == earlier.departed && entry(reducer) == earlier.entry(reducer);
  }
  // Whether the ranks that have not departed may go on. No two sides of a job both can.
  bool has_quorum(size_t world_size) const;
  // Grows with every change, so it orders the views that any one rank passes through.
  uint64_t epoch() const;

  // This view with `reducer` taken out, or taken in.
  View toggled(ReducerId reducer) const;
  View retried(ReducerId reducer) const;
  View merged(const View& other) const;
  // Without the entries that are out of use, which would pile up as reducers come and go.
  View compacted() const;
};

}  // namespace allsum::proto
