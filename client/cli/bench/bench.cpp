// allsum bench: decides who runs the ranks, and is each rank's main function.
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <system_error>

#include "client/cli/bench/report.hpp"
#include "client/cli/launch/launch.hpp"
#include "common/config/environment.hpp"
#include "common/config/launcher.hpp"
#include "common/net/socket.hpp"
#include "proto/text.hpp"

namespace allsum::cli {
namespace {

using proto::cat;

constexpr int kDefaultWorkers = 4;
// With all ranks on this machine there is no slow starter to wait for, only perhaps a mistyped address.
constexpr double kLocalJoinSeconds = 30;

proto::Dtype wire_from_environment() {
  const std::string wire = config::variable("ALLSUM_WIRE").value_or("exact");
  if (config::lower_case(wire) == "bf16") return proto::Dtype::kBfloat16;
  if (config::lower_case(wire) == "fp16") return proto::Dtype::kFloat16;
  if (config::lower_case(wire) != "exact") config::reject("ALLSUM_WIRE", wire, "exact, bf16 or fp16");
  return proto::Dtype::kFloat32;
}

// The kernel would grant the memory, and then kill someone for it.
void require_memory(size_t bytes_each, int ranks) {
  const auto installed = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (bytes_each <= installed / static_cast<size_t>(ranks)) return;
  throw std::invalid_argument(cat("the buffers need ", ranks, " x ", proto::format_bytes(bytes_each),
                                  " and this machine has ", proto::format_bytes(installed),
                                  "; lower -e, -m or --workers, or use --in-place"));
}

void write_json_file(const std::string& path, const std::string& text, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  if (file << text << std::flush) return;
  throw std::runtime_error(
      cat("-J/--output_file: cannot write ", proto::quote(path), ": ", net::error_text(errno)));
}

void add_row(Report& report, const Row& row) {
  report.rows.push_back(row);
  const auto measurements = static_cast<double>(report.rows.size() * (row.out_of_place ? 2 : 1));
  const double busbw = row.in_place.busbw + (row.out_of_place ? row.out_of_place->busbw : 0);
  report.average_busbw +=
      busbw / measurements - report.average_busbw / static_cast<double>(report.rows.size());
  for (const Measurement& figures : {row.out_of_place.value_or(Measurement()), row.in_place}) {
    report.wrong += figures.wrong.value_or(0);
    for (size_t i = 0; i < figures.traffic.size(); ++i) {
      report.reducers[i].sent += figures.traffic[i].sent;
      report.reducers[i].received += figures.traffic[i].received;
    }
  }
}

void publish(const BenchOptions& options, const Report& report) {
  if (!options.json_file.empty())
    write_json_file(options.json_file, to_json(options, report), std::ios::trunc);
  if (options.json) {
    std::fputs(to_json(options, report).c_str(), stdout);
  } else {
    print_footer(options, report);
  }
  if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "standard output");
}

void be_a_rank(const BenchOptions& options, const std::vector<Call>& calls, Communicator& comm,
               Backend& backend, bool own_pool) {
  const bool reports = comm.rank() == 0;
  const bool prints_table = reports && !options.json;
  // A bad path should show now, not after the whole run.
  if (reports && !options.json_file.empty()) write_json_file(options.json_file, "", std::ios::app);

  Report report{.workers = comm.world_size(), .gpus_per_node = backend.gpus_per_node(), .own_pool = own_pool};
  for (const Traffic& reducer : backend.traffic()) report.reducers.push_back({reducer.address});
  if (prints_table) print_preamble(options, report);
  for (int cycle = 0; cycle < options.cycles; ++cycle) {
    for (const Call& call : calls) {
      add_row(report, measure(options, call, backend, comm));
      if (prints_table) print_last_row(report);
    }
  }
  if (reports) publish(options, report);
  comm.barrier();  // a launcher ends rank 0 as soon as another rank fails
  if (report.wrong != 0) throw std::runtime_error(cat(report.wrong, " values were wrong"));
}

int bench(BenchOptions options) {
  if (options.servers) setenv("ALLSUM_SERVERS", options.servers->c_str(), 1);
  options.wire = wire_from_environment();
  const bool own_pool = !pool_is_named();
  const auto placement = config::placement_from_environment();
  if (placement) {
    const std::string rank =
        cat("the environment makes this rank ", placement->rank, " of ", placement->world_size);
    if (own_pool) {
      throw std::invalid_argument(
          rank + ", but names no pool; set ALLSUM_SERVERS, or put `allsum run --` before the launcher");
    }
    if (options.reducers || options.workers.value_or(placement->world_size) != placement->world_size) {
      throw std::invalid_argument(
          cat(options.reducers ? "--reducers" : "--workers", " cannot be used: ", rank));
    }
  }
  const int world_size = placement ? placement->world_size : options.workers.value_or(kDefaultWorkers);
  const std::vector<Call> calls = list_calls(options, world_size);
  const size_t bytes = memory_needed(options, calls, world_size);
  if (!options.cuda) require_memory(bytes, placement ? 1 : world_size);

  Options joining;
  if (options.timeout) joining.timeout_seconds = options.timeout->count();
  if (!placement && !options.timeout && !config::variable("ALLSUM_TIMEOUT")) {
    joining.join_timeout_seconds = kLocalJoinSeconds;
  }
  // Outside the body, so that a rank that throws gives its reason before the others can report that it left.
  std::optional<Communicator> comm;
  std::unique_ptr<Backend> backend;
  const auto body = [&] {
    comm.emplace(joining);
    backend = options.cuda ? make_cuda_backend(joining, !placement, bytes) : make_host_backend(*comm, bytes);
    be_a_rank(options, calls, *comm, *backend, own_pool);
    backend.reset();
    comm.reset();
    return 0;
  };
  return placement ? body() : launch({.ranks = world_size, .reducers = options.reducers, .body = body});
}

}  // namespace

Command bench_command() {
  const auto options = std::make_shared<BenchOptions>();
  return {
      .name = "bench",
      .summary = "Time and check collectives, with nccl-tests' flags and columns.",
      .footer =
          "Examples:\n"
          "  allsum bench -b 1K -e 64M -f 4                  its own workers and reducers\n"
          "  allsum bench --servers r0,r1 --workers 2        its own workers on a real pool\n"
          "  mpirun -n 8 allsum bench --servers r0,r1        one worker each; also under torchrun or srun",
      .flags = bench_flags(*options),
      .run = [options](const std::vector<std::string>&) { return bench(*options); }};
}

}  // namespace allsum::cli
