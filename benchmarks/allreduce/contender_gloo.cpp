#include <gloo/allreduce.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/barrier.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include "benchmarks/allreduce/timing.hpp"
#include "common/config/launcher.hpp"
#include "common/config/values.hpp"

namespace allsum::lab {
namespace {

using Context = std::shared_ptr<gloo::Context>;
using Choice = gloo::AllreduceOptions::Algorithm;

// The interface that PyTorch uses.
std::function<void()> with_options(const Context& context, std::span<float> data, Choice algorithm) {
  return [context, data, algorithm] {
    gloo::AllreduceOptions options(context);
    options.setAlgorithm(algorithm);
    options.setOutput(data.data(), data.size());
    options.setReduceFunction(
        static_cast<void (*)(void*, const void*, const void*, size_t)>(gloo::sum<float>));
    gloo::allreduce(options);
  };
}

// The older interface, which sets its buffers up once.
template <class Algorithm>
std::function<void()> with_class(const Context& context, std::span<float> data) {
  auto algorithm =
      std::make_shared<Algorithm>(context, std::vector{data.data()}, static_cast<int>(data.size()));
  return [algorithm] { algorithm->run(); };
}

std::function<void()> prepare(const std::string& name, const Context& context, std::span<float> data) {
  if (name == "ring") return with_options(context, data, Choice::RING);
  if (name == "bcube") return with_options(context, data, Choice::BCUBE);
  if (name == "ring-chunked") return with_class<gloo::AllreduceRingChunked<float>>(context, data);
  if (name == "ring-whole") return with_class<gloo::AllreduceRing<float>>(context, data);
  if (name == "halving-doubling") return with_class<gloo::AllreduceHalvingDoubling<float>>(context, data);
  config::reject("ALGORITHM", name, "ring, bcube, ring-chunked, ring-whole or halving-doubling");
}

}  // namespace

const std::string_view kUsage = "STEPS ALGORITHM EMPTY_FOLDER";

void run(const std::vector<std::string>& arguments) {
  const config::Placement place = config::placement_from_environment().value();
  gloo::transport::tcp::attr link;
  link.iface = "eth0";
  link.ai_family = AF_INET;
  auto device = gloo::transport::tcp::CreateDevice(link);
  gloo::rendezvous::FileStore store(arguments[2]);
  const auto context = std::make_shared<gloo::rendezvous::Context>(place.rank, place.world_size);
  context->setTimeout(std::chrono::minutes(10));
  context->connectFullMesh(store, device);

  // Kept to the end, since a slower rank may still write to the buffers that they registered.
  std::vector<std::function<void()>> algorithms;
  run_steps(parse_steps(arguments[0]), place.rank, place.world_size, [&](std::span<float> data) {
    return algorithms.emplace_back(prepare(arguments[1], context, data));
  });
  gloo::BarrierOptions everyone(context);
  gloo::barrier(everyone);
}

}  // namespace allsum::lab
