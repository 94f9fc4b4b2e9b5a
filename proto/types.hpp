// Element types, operators and kinds of call. The first two have NCCL's numbers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace allsum::proto {

enum class Dtype : uint8_t {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16,
  kFloat8E4M3,
  kFloat8E5M2
};
enum class Op : uint8_t { kSum, kProd, kMax, kMin, kAvg };
enum class Kind : uint8_t { kAllReduce, kReduceScatter, kAllGather, kBroadcast, kReduce, kBarrier };

inline constexpr std::array<std::string_view, 12> kDtypeNames = {
    "int8",    "uint8",   "int32",   "uint32",   "int64",       "uint64",
    "float16", "float32", "float64", "bfloat16", "float8_e4m3", "float8_e5m2"};
inline constexpr std::array<std::string_view, 5> kOpNames = {"sum", "prod", "max", "min", "avg"};
inline constexpr std::array<std::string_view, 6> kKindNames = {"all-reduce", "reduce-scatter", "all-gather",
                                                               "broadcast",  "reduce",         "barrier"};

constexpr bool is_valid(Dtype dtype) { return static_cast<size_t>(dtype) < kDtypeNames.size(); }
constexpr bool is_valid(Op op) { return static_cast<size_t>(op) < kOpNames.size(); }
constexpr bool is_valid(Kind kind) { return static_cast<size_t>(kind) < kKindNames.size(); }

constexpr std::string_view name_of(Dtype dtype) { return kDtypeNames[static_cast<size_t>(dtype)]; }
constexpr std::string_view name_of(Op op) { return kOpNames[static_cast<size_t>(op)]; }
constexpr std::string_view name_of(Kind kind) { return kKindNames[static_cast<size_t>(kind)]; }

constexpr size_t size_of(Dtype dtype) {
  constexpr std::array<uint8_t, kDtypeNames.size()> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return kSizes[static_cast<size_t>(dtype)];
}

constexpr bool has_root(Kind kind) { return kind == Kind::kBroadcast || kind == Kind::kReduce; }
constexpr bool reduces(Kind kind) {
  return kind == Kind::kAllReduce || kind == Kind::kReduceScatter || kind == Kind::kReduce;
}

}  // namespace allsum::proto
