#include "client/cli/input/names.hpp"

#include "common/config/values.hpp"

namespace allsum::cli {

using proto::Dtype;

std::string plain_name(std::string_view text) {
  std::string word = config::lower_case(config::trim(text));
  std::erase_if(word, [](char c) { return c == '-' || c == '_' || c == ' '; });
  return word;
}

std::optional<Dtype> find_dtype(std::string_view text) {
  const std::string word = plain_name(text);
  if (word == "fp64" || word == "f64") return Dtype::kFloat64;
  if (word == "fp32" || word == "f32" || word == "tf32") return Dtype::kFloat32;
  if (word == "fp16" || word == "f16") return Dtype::kFloat16;
  if (word == "bf16") return Dtype::kBfloat16;
  if (word == "fp8" || word == "float8") return Dtype::kFloat8E4M3;
  const auto nccls = find_name<Dtype>(kNcclTypeNames, word);
  return nccls ? nccls : find_name<Dtype>(proto::kDtypeNames, word);
}

std::vector<std::string_view> split_at(char separator, std::string_view text) {
  std::vector<std::string_view> parts;
  for (size_t start = 0; start <= text.size(); start += parts.back().size() + 1) {
    parts.push_back(text.substr(start, text.find(separator, start) - start));
  }
  return parts;
}

std::string parse_path(std::string_view name, std::string_view text) {
  if (text.empty()) config::reject(name, text, "a file's name");
  return std::string(text);
}

}  // namespace allsum::cli
