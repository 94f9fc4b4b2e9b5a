// Names as people type them: all-reduce, all_reduce and AllReduce are the same.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "proto/types.hpp"

namespace allsum::cli {

// As nccl-tests prints them, in the order of proto::Dtype.
inline constexpr std::array<std::string_view, 12> kNcclTypeNames = {"int8",   "uint8",    "int32",  "uint32",
                                                                    "int64",  "uint64",   "half",   "float",
                                                                    "double", "bfloat16", "f8e4m3", "f8e5m2"};

// In lower case, without hyphens, underscores and spaces.
std::string plain_name(std::string_view text);

// `names` are in the order of the enum.
template <class Enum>
std::optional<Enum> find_name(std::span<const std::string_view> names, std::string_view text) {
  for (size_t i = 0; i < names.size(); ++i) {
    if (plain_name(names[i]) == plain_name(text)) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

// By any of its names: half, float16 or fp16.
std::optional<proto::Dtype> find_dtype(std::string_view text);

// Keeps empty parts.
std::vector<std::string_view> split_at(char separator, std::string_view text);

// Throws std::invalid_argument if it is empty.
std::string parse_path(std::string_view name, std::string_view text);

}  // namespace allsum::cli
