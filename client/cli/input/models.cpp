#include "client/cli/input/models.hpp"

#include "client/cli/input/names.hpp"
#include "common/config/values.hpp"

namespace allsum::cli {
namespace {

// Adds a weight matrix and its bias and norm `vectors`. A batch multiplies by each weight `uses` times.
void add_layer(Model& model, uint64_t inputs, uint64_t outputs, uint64_t uses, int vectors) {
  model.tensors.push_back({inputs * outputs, 2.0 * static_cast<double>(inputs * outputs * uses)});
  for (int i = 0; i < vectors; ++i) model.tensors.push_back({outputs, 0});
  model.parameters += (inputs + vectors) * outputs;
}

constexpr int kBias = 1, kNorm = 2;

void add_transformer(Model& model, int blocks, uint64_t width, uint64_t tokens) {
  for (int block = 0; block < blocks; ++block) {
    for (int i = 0; i < 3; ++i) add_layer(model, width, width, tokens, kBias);  // query, key and value
    add_layer(model, width, width, tokens, kBias + kNorm);
    add_layer(model, width, 4 * width, tokens, kBias);
    add_layer(model, 4 * width, width, tokens, kBias + kNorm);
  }
}

Model bert(const char* name, int blocks, uint64_t width) {
  constexpr uint64_t kSequences = 32, kLength = 128;
  Model model{name};
  add_layer(model, 30522, width, 0, 0);  // words
  add_layer(model, 512, width, 0, 0);    // positions
  add_layer(model, 2, width, 0, kNorm);  // segments
  add_transformer(model, blocks, width, kSequences * kLength);
  add_layer(model, width, width, kSequences, kBias);  // the pooler
  return model;
}

Model gpt2() {
  constexpr uint64_t kWidth = 768, kTokens = 8 * 1024;
  Model model{"gpt-2"};
  add_layer(model, 50257, kWidth, 0, 0);
  add_layer(model, 1024, kWidth, 0, kNorm);
  add_transformer(model, 12, kWidth, kTokens);
  model.tensors.back().forward_flops = 2.0 * 50257 * kWidth * kTokens;  // the head shares the words' weights
  return model;
}

// Llama's layout: no biases, a gated MLP of `hidden` units, keys and values of `kv_width`, and an untied
// head.
Model llama(const char* name, int blocks, uint64_t width, uint64_t kv_width, uint64_t hidden) {
  constexpr uint64_t kWords = 32000, kTokens = 4096;
  constexpr int kRmsNorm = 1;
  Model model{name};
  add_layer(model, kWords, width, 0, kRmsNorm);
  for (int block = 0; block < blocks; ++block) {
    for (const uint64_t outputs : {width, kv_width, kv_width}) add_layer(model, width, outputs, kTokens, 0);
    add_layer(model, width, width, kTokens, kRmsNorm);
    for (int i = 0; i < 2; ++i) add_layer(model, width, hidden, kTokens, 0);
    add_layer(model, hidden, width, kTokens, kRmsNorm);
  }
  add_layer(model, width, kWords, kTokens, 0);
  return model;
}

Model resnet50() {
  constexpr uint64_t kImages = 128;
  Model model{"resnet-50"};
  const auto convolve = [&](uint64_t kernel, uint64_t in, uint64_t out, uint64_t side) {
    add_layer(model, kernel * kernel * in, out, kImages * side * side, kNorm);
  };
  convolve(7, 3, 64, 112);
  uint64_t channels = 64, width = 64, side = 56;
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      convolve(1, channels, width, block == 0 && width > 64 ? 2 * side : side);
      convolve(3, width, width, side);
      convolve(1, width, 4 * width, side);
      if (block == 0) convolve(1, channels, 4 * width, side);  // the shortcut
      channels = 4 * width;
    }
    width *= 2;
    side /= 2;
  }
  add_layer(model, channels, 1000, kImages, kBias);
  return model;
}

}  // namespace

Model parse_model(std::string_view name, std::string_view text) {
  const std::string word = plain_name(text);
  if (word == "bertbase") return bert("bert-base", 12, 768);
  if (word == "bertlarge") return bert("bert-large", 24, 1024);
  if (word == "resnet50") return resnet50();
  if (word == "gpt2") return gpt2();
  if (word == "llama1b" || word == "1b") return llama("llama-1b", 22, 2048, 256, 5632);    // TinyLlama
  if (word == "llama7b" || word == "7b") return llama("llama-7b", 32, 4096, 4096, 11008);  // Llama 2
  if (word == "llama70b" || word == "70b") return llama("llama-70b", 80, 8192, 1024, 28672);
  config::reject(name, text, kModelNames);
}

}  // namespace allsum::cli
