// What liballsum and liballsum-cuda both do with the arguments and exceptions at their C entry points.
#pragma once

#include <allsum/allsum.h>

#include <algorithm>
#include <array>
#include <bitset>
#include <cstring>
#include <new>
#include <span>
#include <stdexcept>

#include "common/base/text.hpp"
#include "proto/limits.hpp"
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

// The caller's struct may be an older, shorter one or a newer, longer one.
template <class Struct>
allsum_status copy_out(Struct value, Struct* target) {
  if (target == nullptr || target->size < sizeof target->size)
    throw std::invalid_argument("set the struct's `size` before asking for it");
  value.size = target->size;
  std::memcpy(target, &value, std::min(sizeof value, value.size));
  return ALLSUM_OK;
}

inline void copy_text(std::string_view text, std::span<char> target) {
  target[text.copy(target.data(), target.size() - 1)] = '\0';
}

// What an allsum_failure points into. It owns no heap memory, so it works when memory has run out, after the
// thread's destructors have run, and in shared memory.
struct FailureRecord {
  allsum_status status = ALLSUM_OK;
  std::array<char, proto::kMaxText + 256> text{};
  std::bitset<proto::kMaxRanks> ranks;
  std::array<char, 320> reducer{};
  allsum_ticket call = 0;

  static FailureRecord of(allsum_status status, std::string_view text) {
    FailureRecord record{.status = status};
    copy_text(text, record.text);
    return record;
  }

  // Takes the arguments of allsum_comm_failure.
  allsum_status report(allsum_failure* failure, int* blamed, int capacity) const {
    if (capacity < 0 || (capacity > 0 && blamed == nullptr))
      throw std::invalid_argument("`ranks` is NULL or `capacity` is negative");
    int count = 0;
    for (int rank = 0; rank < static_cast<int>(proto::kMaxRanks); ++rank) {
      if (ranks[rank] && ++count <= capacity) blamed[count - 1] = rank;
    }
    return copy_out<allsum_failure>(
        {0, status, count, reducer[0] ? reducer.data() : nullptr, call, text.data()}, failure);
  }
};
inline constexpr FailureRecord kNoFailure;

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
