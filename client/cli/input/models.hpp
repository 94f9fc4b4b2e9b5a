// Well-known models, as the gradients that their backward pass gives.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace allsum::cli {

struct Model {
  struct Tensor {
    uint64_t parameters;
    double forward_flops;  // for one batch
  };
  std::string name;
  std::vector<Tensor> tensors;  // in the order of the forward pass
  uint64_t parameters = 0;      // of all tensors
};

inline constexpr std::string_view kModelNames =
    "bert-base, bert-large, resnet-50, gpt-2, llama-1b, llama-7b or llama-70b";

Model parse_model(std::string_view name, std::string_view text);

}  // namespace allsum::cli
