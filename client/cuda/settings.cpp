#include "client/cuda/settings.hpp"

#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>

#include "client/cuda/failure.hpp"
#include "client/cuda/libraries.hpp"
#include "common/config/environment.hpp"
#include "common/config/launcher.hpp"
#include "common/config/values.hpp"
#include "proto/limits.hpp"

namespace allsum::cuda {
namespace {

// 2 MiB is enough for a copy to reach the bus's rate, and a few dozen of them cover a fast link's round trip.
constexpr size_t kDefaultSlice = size_t{2} << 20;
constexpr size_t kDefaultMemory = size_t{64} << 20;
constexpr size_t kSliceUnit = 256;
constexpr size_t kMostSlots = 256;
constexpr Seconds kDefaultTimeout{600};

// A caller built against a later header has a longer struct, whose further fields we do not know.
template <class Options>
Options known_fields(const Options* given, Options defaults, const char* initializer) {
  if (!given) return defaults;
  require(given->size >= sizeof(Options), "the options' size is ", given->size, ": start from ", initializer);
  std::memcpy(&defaults, given, sizeof defaults);
  defaults.size = sizeof defaults;
  return defaults;
}

size_t bytes_from(size_t option, const char* name, size_t fallback) {
  if (option > 0) return option;
  const auto text = config::variable(name);
  return text ? config::parse_bytes(name, *text) : fallback;
}

// The same facts as NCCL goes by, so that both see the same nodes.
std::string this_host() {
  if (auto id = config::variable("NCCL_HOSTID")) return *id;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return cat(name.data(), " ", boot);
}

config::Placement placement_in(ncclComm* comm) {
  config::Placement placement;
  check(nccl().ncclCommUserRank(comm, &placement.rank), "read the given communicator");
  check(nccl().ncclCommCount(comm, &placement.world_size), "read the given communicator");
  return placement;
}

void place(allsum_options& network, ncclComm* users_nccl) {
  if (network.rank == -1 || network.world_size == 0) {
    auto placement = config::placement_from_environment();
    if (!placement && users_nccl) placement = placement_in(users_nccl);
    require(placement.has_value(), "no rank is set: set RANK and WORLD_SIZE, or give them in the options");
    if (network.rank == -1) network.rank = placement->rank;
    if (network.world_size == 0) network.world_size = placement->world_size;
  }
  require(network.world_size > 0 && static_cast<size_t>(network.world_size) <= proto::kMaxRanks,
          "the world size is ", network.world_size, "; it must be from 1 to ", proto::kMaxRanks);
  require(network.rank >= 0 && network.rank < network.world_size, "rank ", network.rank,
          " is not in a world of ", network.world_size);
}

void size_slots(CudaSettings& settings, const allsum_cuda_options& options) {
  const size_t slice = bytes_from(options.slice_bytes, "ALLSUM_CUDA_SLICE", kDefaultSlice);
  const size_t memory = bytes_from(options.pinned_bytes, "ALLSUM_CUDA_MEMORY", kDefaultMemory);
  require(slice >= kSliceUnit, "ALLSUM_CUDA_SLICE is ", slice, " bytes; it must be at least ", kSliceUnit);
  settings.slice_bytes = slice - slice % kSliceUnit;
  settings.slots =
      std::min((std::max(memory, kCounterBytes) - kCounterBytes) / settings.slice_bytes, kMostSlots);
  require(settings.slots >= 2, "ALLSUM_CUDA_MEMORY is ", format_bytes(memory), "; it must hold 4 KiB and ",
          "two slices of ", format_bytes(settings.slice_bytes), " (ALLSUM_CUDA_SLICE)");
}

void set_timeouts(CudaSettings& settings) {
  const allsum_options& network = settings.network;
  require(network.timeout_seconds >= 0 && network.join_timeout_seconds >= 0,
          "a timeout in the options is negative or not a number");
  settings.timeout = Seconds(network.timeout_seconds);
  if (network.timeout_seconds == 0) {
    const auto text = config::variable("ALLSUM_TIMEOUT");
    settings.timeout = text ? config::parse_duration("ALLSUM_TIMEOUT", *text) : kDefaultTimeout;
  }
  settings.join_timeout =
      network.join_timeout_seconds > 0 ? Seconds(network.join_timeout_seconds) : settings.timeout;
}

}  // namespace

CudaSettings read_settings(const allsum_options* options, const allsum_cuda_options* cuda_options) {
  const auto own =
      known_fields<allsum_cuda_options>(cuda_options, ALLSUM_CUDA_OPTIONS_INIT, "ALLSUM_CUDA_OPTIONS_INIT");
  CudaSettings settings;
  settings.network = known_fields<allsum_options>(options, ALLSUM_OPTIONS_INIT, "ALLSUM_OPTIONS_INIT");
  settings.job = settings.network.job ? settings.network.job : config::job_from_environment().value_or("");
  settings.has_pool = settings.network.servers || config::variable("ALLSUM_SERVERS");
  settings.host_id = own.host_id && *own.host_id ? own.host_id : this_host();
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
  place(settings.network, own.nccl);
  size_slots(settings, own);
  set_timeouts(settings);
  return settings;
}

}  // namespace allsum::cuda
