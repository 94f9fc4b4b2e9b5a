#include "client/cuda/settings.hpp"

#include <atomic>
#include <cstdio>

#include "client/cuda/failure.hpp"
#include "client/cuda/libraries.hpp"
#include "client/lib/boundary.hpp"
#include "client/lib/wire_choice.hpp"
#include "common/config/environment.hpp"
#include "common/config/launcher.hpp"
#include "common/config/settings.hpp"
#include "common/host/host_id.hpp"

namespace allsum::cuda {
namespace {

using config::kSettings;

constexpr size_t kSliceUnit = 256;
static_assert(kSliceUnit % (proto::kInt8GroupElements * sizeof(float)) == 0, "a slice must not cut a group");
constexpr size_t kFirstOptionsSize = 48;  // of allsum_cuda_options
constexpr size_t kMostSlots = 256;

void resolve_rank(allsum_options& network, ncclComm* users_nccl, bool is_joiner) {
  std::optional<config::Placement> in_nccl;
  if (users_nccl) {
    check(nccl().ncclCommUserRank(users_nccl, &in_nccl.emplace().rank), "read the given communicator");
    check(nccl().ncclCommCount(users_nccl, &in_nccl->world_size), "read the given communicator");
  }
  if (is_joiner) {
    const config::Placement in_node =
        in_nccl ? *in_nccl
                : config::Placement{config::local_rank(), static_cast<int>(config::ranks_on_this_host())};
    if (network.rank == -1) network.rank = in_node.rank;
    if (network.world_size == 0) network.world_size = in_node.world_size;
  }
  const auto placement = config::resolve_placement({network.rank, network.world_size}, in_nccl);
  network.rank = placement.rank;
  network.world_size = placement.world_size;
}

void size_slots(CudaSettings& settings, const allsum_cuda_options& options) {
  const size_t slice = options.slice_bytes > 0 ? options.slice_bytes : kSettings.cuda_slice.read();
  const size_t memory = options.pinned_bytes > 0 ? options.pinned_bytes : kSettings.cuda_memory.read();
  require(slice >= kSliceUnit, "ALLSUM_CUDA_SLICE is ", slice, " bytes; it must be at least ", kSliceUnit);
  settings.slice_bytes = slice - slice % kSliceUnit;
  settings.slots =
      std::min((std::max(memory, kCounterBytes) - kCounterBytes) / settings.slice_bytes, kMostSlots);
  require(settings.slots >= 2, "ALLSUM_CUDA_MEMORY is ", format_bytes(memory), "; it must hold 4 KiB and ",
          "two slices of ", format_bytes(settings.slice_bytes), " (ALLSUM_CUDA_SLICE)");
}

}  // namespace

CudaSettings read_settings(const allsum_options* options, const allsum_cuda_options* cuda_options,
                           bool is_joiner) {
  allsum_warn_of_unknown_variables();  // a job on one node makes no communicator of liballsum's
  const auto own = client::read_options<allsum_cuda_options>(cuda_options, ALLSUM_CUDA_OPTIONS_INIT,
                                                             kFirstOptionsSize, "ALLSUM_CUDA_OPTIONS_INIT");
  CudaSettings settings;
  settings.network = client::read_options(options);
  require(!settings.network.rank_labels, "options.rank_labels is not supported with GPU buffers");
  settings.job = settings.network.job ? settings.network.job : config::job_from_environment().value_or("");
  settings.network.host_id = "";  // NCCL has already combined a node's GPUs
  const char* own_reducers = settings.network.own_reducers;
  settings.has_pool = settings.network.servers || kSettings.servers.text() || (own_reducers && *own_reducers);
  settings.host_id = own.host_id && *own.host_id ? own.host_id : host::this_host();
  require(own.device >= -1, "there is no GPU ", own.device);
  settings.device = own.device;
  settings.users_nccl = own.nccl;
  settings.nccl_id_is_fixed = config::variable("NCCL_COMM_ID").has_value();
  if (own.nccl) {
    // A second copy of NCCL could not read the first one's communicator.
    require(process_has_nccl(),
            "the given NCCL communicator belongs to a copy of NCCL that the program hides: ",
            "link NCCL as a shared library, or give no communicator");
    check(nccl().ncclCommCuDevice(own.nccl, &settings.device), "read the given communicator");
    require(own.device == -1 || own.device == settings.device, "the given NCCL communicator is on GPU ",
            settings.device, ", not on GPU ", own.device);
  }
  resolve_rank(settings.network, own.nccl, is_joiner);
  size_slots(settings, own);
  settings.wire = client::read_wire(settings.network);
  const auto timeouts =
      config::resolve_timeouts(settings.network.timeout_seconds, settings.network.join_timeout_seconds);
  settings.timeout = timeouts.call;
  settings.join_timeout = timeouts.join;
  settings.silence = kSettings.silence.read();
  return settings;
}

CudaSettings for_later_generations(CudaSettings settings, int device) {
  allsum_options& network = settings.network;
  for (const char** text : {&network.servers, &network.job, &network.launch, &network.token, &network.wire,
                            &network.own_reducers}) {
    if (*text) *text = settings.texts.emplace_back(std::make_shared<std::string>(*text))->c_str();
  }
  network.party = nullptr;
  network.global_rank = nullptr;  // the ranks are numbered anew
  settings.users_nccl = nullptr;
  settings.device = device;
  return settings;
}

void warn_of_one_hardware_queue() {
  static constinit std::atomic<bool> warned = false;
  if (config::variable("CUDA_DEVICE_MAX_CONNECTIONS") != "1" || warned.exchange(true)) return;
  (void)std::fputs(
      "allsum: warning: CUDA_DEVICE_MAX_CONNECTIONS is 1, so the GPU's later work waits for each call to the "
      "reducers instead of running beside it; set it to 32 if the program allows\n",
      stderr);
}

}  // namespace allsum::cuda
