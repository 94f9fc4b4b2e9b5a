// Data-parallel training of a small network. Each rank makes its own data, and each layer's gradient is
// averaged over the ranks while the backward pass goes on to the layers below it.
//
//   allsum run -n 4 -- ./train
#include <allsum/allsum.hpp>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

namespace {

using Vector = std::vector<float>;
using Batch = std::vector<Vector>;

constexpr size_t kFeatures = 8;
constexpr size_t kHidden = 32;
constexpr size_t kBatchSize = 16;
constexpr int kEpochs = 6;
constexpr int kStepsPerEpoch = 80;
constexpr float kLearningRate = 0.05F;

Vector random_vector(size_t size, float deviation, std::mt19937& random) {
  std::normal_distribution<float> normal(0, deviation);
  Vector values(size);
  for (float& value : values) value = normal(random);
  return values;
}

// What the network has to learn.
float target(const Vector& x) { return std::sin(x[0]) + std::abs(x[1]) - 0.5F * x[2]; }

// A dense layer on the ReLU of its input, or on the input itself for the first.
struct Layer {
  size_t inputs;
  size_t outputs;
  bool rectifies;
  Vector weights{};  // for each output, its inputs' weights and then its bias
  Vector gradient{};
  Batch seen{};

  Batch forward(Batch batch) {
    Batch result(batch.size(), Vector(outputs));
    for (size_t n = 0; n < batch.size(); ++n) {
      for (float& x : batch[n]) x = rectifies && x < 0 ? 0 : x;
      for (size_t o = 0; o < outputs; ++o) {
        const float* row = &weights[o * (inputs + 1)];
        result[n][o] = row[inputs];
        for (size_t i = 0; i < inputs; ++i) result[n][o] += row[i] * batch[n][i];
      }
    }
    seen = std::move(batch);
    return result;
  }

  // Takes the loss's derivative at the outputs, sets `gradient`, and returns the derivative at the inputs.
  Batch backward(const Batch& slope) {
    gradient.assign(weights.size(), 0);
    Batch result(slope.size(), Vector(inputs));
    for (size_t n = 0; n < slope.size(); ++n) {
      for (size_t o = 0; o < outputs; ++o) {
        const size_t row = o * (inputs + 1);
        gradient[row + inputs] += slope[n][o];
        for (size_t i = 0; i < inputs; ++i) {
          gradient[row + i] += slope[n][o] * seen[n][i];
          if (!rectifies || seen[n][i] > 0) result[n][i] += slope[n][o] * weights[row + i];
        }
      }
    }
    return result;
  }
};

// Gives the mean squared error over all ranks' batches.
float train_step(allsum::Communicator& comm, std::vector<Layer>& layers, std::mt19937& random) {
  Batch data(kBatchSize);
  for (Vector& sample : data) sample = random_vector(kFeatures, 1, random);
  Batch signal = data;
  for (Layer& layer : layers) signal = layer.forward(signal);

  float loss = 0;
  for (size_t n = 0; n < kBatchSize; ++n) {
    const float error = signal[n][0] - target(data[n]);
    loss += error * error / kBatchSize;
    signal[n][0] = 2 * error / kBatchSize;
  }

  std::vector<allsum::Request> averages;
  for (size_t i = layers.size(); i-- > 0;) {
    signal = layers[i].backward(signal);
    Vector& gradient = layers[i].gradient;
    averages.push_back(comm.iallreduce(gradient.data(), gradient.data(), gradient.size(), ALLSUM_AVG));
  }
  for (const allsum::Request& average : averages) average.wait();

  for (Layer& layer : layers) {
    for (size_t i = 0; i < layer.weights.size(); ++i) layer.weights[i] -= kLearningRate * layer.gradient[i];
  }
  comm.allreduce(&loss, &loss, 1, ALLSUM_AVG);
  return loss;
}

bool equal_on_all_ranks(allsum::Communicator& comm, const Vector& weights) {
  Vector least(weights.size());
  Vector greatest(weights.size());
  comm.allreduce(weights.data(), least.data(), weights.size(), ALLSUM_MIN);
  comm.allreduce(weights.data(), greatest.data(), weights.size(), ALLSUM_MAX);
  return least == greatest;
}

bool train() {
  std::vector<Layer> layers = {{kFeatures, kHidden, false}, {kHidden, kHidden, true}, {kHidden, 1, true}};
  allsum::Communicator comm;  // the rank and the pool come from the environment
  std::mt19937 random(static_cast<unsigned>(comm.rank()));
  for (Layer& layer : layers) {
    const float deviation = 1 / std::sqrt(static_cast<float>(layer.inputs));
    layer.weights = random_vector(layer.outputs * (layer.inputs + 1), deviation, random);
    comm.broadcast(layer.weights.data(), layer.weights.data(), layer.weights.size(), 0);
  }

  for (int epoch = 1; epoch <= kEpochs; ++epoch) {
    float loss = 0;
    for (int step = 0; step < kStepsPerEpoch; ++step)
      loss += train_step(comm, layers, random) / kStepsPerEpoch;
    if (comm.rank() == 0) std::printf("epoch %d  loss %.4f\n", epoch, loss);
  }

  bool equal = true;
  for (const Layer& layer : layers) equal &= equal_on_all_ranks(comm, layer.weights);
  if (comm.rank() == 0) {
    std::printf("weights are %s on all %d ranks\n", equal ? "equal" : "NOT equal", comm.world_size());
  }
  return equal;
}

}  // namespace

int main() {
  try {
    return train() ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "train: %s\n", error.what());
    return 1;
  }
}
