// train.cpp on GPUs: data-parallel training of a small network. Each rank makes its own data, and each
// layer's gradient is averaged on a second stream while the backward pass goes on to the layers below it.
//
//   nvcc -std=c++17 -o train-cuda train_cuda.cu -lallsum-cuda -lallsum
//   allsum run -n 2 -- ./train-cuda        (one rank for each GPU)
#include <allsum/cuda.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace {

constexpr int kFeatures = 8;
constexpr int kHidden = 32;
constexpr int kBatchSize = 16;
constexpr int kSteps = 100;
constexpr float kLearningRate = 0.05F;

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "train-cuda: %s\n", message);
  std::_Exit(1);
}
void check(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}
void check(allsum_status status) {
  if (status != ALLSUM_OK) fail(allsum_cuda_last_error());
}

// A dense layer on the ReLU of its input, or on the input itself for the first. A row of weights has an
// output's weight for each input, and then its bias.
struct Shape {
  int inputs;
  int outputs;
  bool rectifies;

  __host__ __device__ int row() const { return inputs + 1; }
  __host__ __device__ int weights() const { return outputs * row(); }
  __device__ float active(float x) const { return rectifies && x < 0 ? 0 : x; }
};

// Each kernel has one thread for each value that it writes.
__device__ int block() { return static_cast<int>(blockIdx.x); }
__device__ int thread() { return static_cast<int>(threadIdx.x); }

__global__ void forward(Shape shape, const float* weights, const float* in, float* out) {
  const float* row = weights + thread() * shape.row();
  float sum = row[shape.inputs];
  for (int i = 0; i < shape.inputs; ++i) sum += row[i] * shape.active(in[block() * shape.inputs + i]);
  out[block() * shape.outputs + thread()] = sum;
}

// Computes the mean squared error against the target function, and its derivative at each prediction.
__global__ void compare(const float* data, const float* predictions, float* slope, float* loss) {
  *loss = 0;
  for (int n = 0; n < kBatchSize; ++n) {
    const float* x = data + n * kFeatures;
    const float error = predictions[n] - (sinf(x[0]) + fabsf(x[1]) - 0.5F * x[2]);
    *loss += error * error / kBatchSize;
    slope[n] = 2 * error / kBatchSize;
  }
}

__global__ void weight_gradient(Shape shape, const float* in, const float* slope, float* gradient) {
  float sum = 0;
  for (int n = 0; n < kBatchSize; ++n) {
    const float input = thread() < shape.inputs ? shape.active(in[n * shape.inputs + thread()]) : 1;
    sum += slope[n * shape.outputs + block()] * input;
  }
  gradient[block() * shape.row() + thread()] = sum;
}

__global__ void input_slope(Shape shape, const float* weights, const float* in, const float* slope,
                            float* out) {
  float sum = 0;
  for (int o = 0; o < shape.outputs; ++o)
    sum += slope[block() * shape.outputs + o] * weights[o * shape.row() + thread()];
  const int at = block() * shape.inputs + thread();
  out[at] = in[at] > 0 ? sum : 0;
}

__global__ void descend(Shape shape, const float* gradient, float* weights) {
  const int at = block() * shape.row() + thread();
  weights[at] -= kLearningRate * gradient[at];
}

template <class... Parameters, class... Arguments>
void launch(cudaStream_t stream, int blocks, int threads, void (*kernel)(Parameters...),
            Arguments... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// The memory is never freed: it is used until the program ends.
float* on_gpu(int count) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(float)));
  return static_cast<float*>(memory);
}

struct Layer {
  Shape shape;
  float* weights = on_gpu(shape.weights());
  float* gradient = on_gpu(shape.weights());
  float* out = on_gpu(kBatchSize * shape.outputs);
  float* slope = on_gpu(kBatchSize * shape.outputs);  // of the loss, at `out`
};

struct Trainer {
  allsum_cuda_comm* comm;
  std::mt19937 random{static_cast<unsigned>(allsum_cuda_comm_rank(comm))};
  std::vector<Layer> layers = {
      {{kFeatures, kHidden, false}}, {{kHidden, kHidden, true}}, {{kHidden, 1, true}}};
  float* data = on_gpu(kBatchSize * kFeatures);
  float* loss = on_gpu(1);
  cudaStream_t compute = nullptr;
  cudaStream_t network = nullptr;
  cudaEvent_t event = nullptr;

  void start() {
    check(cudaStreamCreateWithFlags(&compute, cudaStreamNonBlocking));
    check(cudaStreamCreateWithFlags(&network, cudaStreamNonBlocking));
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    for (const Layer& layer : layers) {
      const int count = layer.shape.weights();
      randomize(layer.weights, count, 1 / std::sqrt(static_cast<float>(layer.shape.inputs)));
      check(allsum_cuda_broadcast(layer.weights, layer.weights, count, ALLSUM_FLOAT32, 0, comm, compute));
    }
  }

  void randomize(float* values, int count, float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> host(count);
    for (float& value : host) value = normal(random);
    check(cudaMemcpyAsync(values, host.data(), count * sizeof(float), cudaMemcpyHostToDevice, compute));
  }

  // A failure also releases the stream, so check for one before trusting the values.
  std::vector<float> read(const float* values, int count) const {
    std::vector<float> host(count);
    check(cudaMemcpyAsync(host.data(), values, count * sizeof(float), cudaMemcpyDeviceToHost, compute));
    check(cudaStreamSynchronize(compute));
    check(allsum_cuda_comm_error(comm));
    return host;
  }

  void order(cudaStream_t first, cudaStream_t then) const {
    check(cudaEventRecord(event, first));
    check(cudaStreamWaitEvent(then, event, 0));
  }

  const float* input_of(size_t layer) const { return layer == 0 ? data : layers[layer - 1].out; }

  void step() {
    randomize(data, kBatchSize * kFeatures, 1);
    for (size_t i = 0; i < layers.size(); ++i) {
      const Layer& layer = layers[i];
      launch(compute, kBatchSize, layer.shape.outputs, forward, layer.shape, layer.weights, input_of(i),
             layer.out);
    }
    launch(compute, 1, 1, compare, data, layers.back().out, layers.back().slope, loss);

    for (size_t i = layers.size(); i-- > 0;) {
      const auto& [shape, weights, gradient, out, slope] = layers[i];
      launch(compute, shape.outputs, shape.row(), weight_gradient, shape, input_of(i), slope, gradient);
      order(compute, network);
      // With NCCL: ncclAllReduce(gradient, gradient, shape.weights(), ncclFloat32, ncclAvg, comm, network)
      check(allsum_cuda_allreduce(gradient, gradient, shape.weights(), ALLSUM_FLOAT32, ALLSUM_AVG, comm,
                                  network));
      if (i == 0) break;
      launch(compute, kBatchSize, shape.inputs, input_slope, shape, weights, input_of(i), slope,
             layers[i - 1].slope);
    }
    order(network, compute);
    for (const Layer& layer : layers) {
      launch(compute, layer.shape.outputs, layer.shape.row(), descend, layer.shape, layer.gradient,
             layer.weights);
    }
  }

  float mean_loss() const {
    check(allsum_cuda_allreduce(loss, loss, 1, ALLSUM_FLOAT32, ALLSUM_AVG, comm, compute));
    return read(loss, 1)[0];
  }

  std::vector<float> across_ranks(const Layer& layer, allsum_op op) const {
    const int count = layer.shape.weights();
    check(allsum_cuda_allreduce(layer.weights, layer.gradient, count, ALLSUM_FLOAT32, op, comm, compute));
    return read(layer.gradient, count);
  }
};

}  // namespace

int main() {
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  const char* local_rank = std::getenv("LOCAL_RANK");
  check(cudaSetDevice(local_rank ? std::atoi(local_rank) % gpus : 0));
  allsum_cuda_comm* comm = nullptr;
  check(allsum_cuda_comm_create_from_env(&comm));  // on the current GPU
  const bool reports = allsum_cuda_comm_rank(comm) == 0;

  Trainer trainer{comm};
  trainer.start();
  for (int step = 0; step <= kSteps; ++step) {
    trainer.step();
    if (step % 20 != 0) continue;
    const float loss = trainer.mean_loss();
    if (reports) std::printf("step %3d  loss %.4f\n", step, loss);
  }

  bool equal = true;
  for (const Layer& layer : trainer.layers) {
    const std::vector<float> least = trainer.across_ranks(layer, ALLSUM_MIN);
    equal &= least == trainer.across_ranks(layer, ALLSUM_MAX);
  }
  if (reports) {
    std::printf("weights are %s on all %d ranks\n", equal ? "equal" : "NOT equal",
                allsum_cuda_comm_world_size(comm));
  }
  allsum_cuda_comm_destroy(comm);
  check(cudaEventDestroy(trainer.event));
  for (cudaStream_t stream : {trainer.compute, trainer.network}) check(cudaStreamDestroy(stream));
  return equal ? 0 : 1;
}
