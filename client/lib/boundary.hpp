// What liballsum and liballsum-cuda both do with the arguments and exceptions at their C entry points.
#pragma once

#include <allsum/allsum.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>

#include "common/base/text.hpp"
#include "proto/types.hpp"

namespace allsum::client {

struct StatusAndText {
  allsum_status status;
  const char* text;  // lives as long as the exception
};

inline StatusAndText classify(const std::exception& error) noexcept {
  if (dynamic_cast<const std::invalid_argument*>(&error)) return {ALLSUM_INVALID_ARGUMENT, error.what()};
  return {ALLSUM_SYSTEM_ERROR, dynamic_cast<const std::bad_alloc*>(&error) ? "out of memory" : error.what()};
}

// Reads a size-led options struct from a program that was built against any release's header. Fields that an
// older program lacks keep their defaults. Those that a newer program adds must be zero, which means unset.
// `first_size` is the struct's size in the first release, and `initializer` the macro that fills it.
template <class Options>
Options read_options(const Options* given, Options defaults, size_t first_size, const char* initializer) {
  if (given == nullptr) return defaults;
  if (given->size < first_size || given->size > 4096)
    throw std::invalid_argument(cat("options.size is ", given->size, "; start from ", initializer));
  const size_t known = std::min(given->size, sizeof defaults);
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (std::any_of(bytes + known, bytes + given->size, [](char byte) { return byte != 0; }))
    throw std::invalid_argument("the options set a field that allsum " ALLSUM_VERSION " lacks; upgrade it");
  std::memcpy(&defaults, given, known);
  defaults.size = sizeof defaults;
  return defaults;
}

inline allsum_options read_options(const allsum_options* given) {
  return read_options<allsum_options>(given, ALLSUM_OPTIONS_INIT, offsetof(allsum_options, rank_labels),
                                      "ALLSUM_OPTIONS_INIT");
}

// How one rank's call uses its two buffers.
struct BufferUse {
  proto::Kind kind;
  int root;
  int rank;
  int world_size;

  bool reads_input() const { return kind != proto::Kind::kBroadcast || rank == root; }
  bool writes_output() const { return kind != proto::Kind::kReduce || rank == root; }

  // Whether the buffers overlap without being in place. `part` is the call's count, in bytes.
  bool overlap_wrongly(uintptr_t in, uintptr_t out, size_t part) const {
    const bool scatters = kind == proto::Kind::kReduceScatter;
    const bool gathers = kind == proto::Kind::kAllGather;
    const bool in_place = in + (scatters ? part * rank : 0) == out + (gathers ? part * rank : 0);
    const bool apart =
        in + part * (scatters ? world_size : 1) <= out || out + part * (gathers ? world_size : 1) <= in;
    return reads_input() && writes_output() && !in_place && !apart;
  }
};

}  // namespace allsum::client
