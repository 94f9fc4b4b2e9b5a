// allsum bench: decides who runs the ranks, and is each rank's main function.
#include <unistd.h>

#include <algorithm>

#include "client/cli/bench/report.hpp"
#include "client/cli/bench/traffic.hpp"
#include "client/cli/launch/launch.hpp"
#include "common/config/launcher.hpp"
#include "common/config/settings.hpp"
#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

constexpr int kDefaultWorkers = 4;
// When this command starts all ranks itself, a long wait to join can only mean a wrong address.
constexpr double kLocalJoinSeconds = 30;

// Checked beforehand, since Linux overcommits: mmap would succeed and the OOM killer would strike later.
void require_memory(size_t bytes_each, int ranks) {
  const auto installed = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  require(bytes_each <= installed / static_cast<size_t>(ranks), "the buffers need ", ranks, " x ",
          format_bytes(bytes_each), " and this machine has ", format_bytes(installed),
          "; lower -e, -m or --workers, or use --in-place or a narrower type");
}

void add_row(BenchReport& report, const ResultRow& row) {
  report.rows.push_back(row);
  const double busbw = (row.in_place.busbw + row.out_of_place.value_or(row.in_place).busbw) / 2;
  report.average_busbw += (busbw - report.average_busbw) / static_cast<double>(report.rows.size());
  for (const Measurement& figures :
       {row.out_of_place.value_or(Measurement()), row.in_place, row.step.value_or(Measurement())}) {
    report.wrong += figures.wrong.value_or(0);
    add_traffic(report.reducers, figures.traffic);
  }
}

std::vector<std::vector<int>> ranks_by_node(Communicator& comm, const BenchBackend& backend) {
  if (backend.gpus_per_node() == 0) return {};
  const int own = backend.node();
  std::vector<int> node_of(static_cast<size_t>(comm.world_size()));
  comm.allgather(&own, node_of.data(), 1);
  std::vector<std::vector<int>> nodes(static_cast<size_t>(std::ranges::max(node_of)) + 1);
  for (size_t rank = 0; rank < node_of.size(); ++rank)
    nodes[static_cast<size_t>(node_of[rank])].push_back(static_cast<int>(rank));
  return nodes;
}

void run_rank(RunContext run, const std::vector<Collective>& calls, bool own_pool) {
  const BenchOptions& options = run.options;
  const bool reports = run.all_ranks.rank() == 0;
  const bool prints_table = reports && !options.json;
  const bool writes_json = reports && !options.json_file.empty(),
             writes_html = reports && !options.html_file.empty();
  // Appending nothing finds a bad path before a long run starts, and keeps an earlier run's file.
  if (writes_json) write_file("-J/--output_file", options.json_file, "", std::ios::app);
  if (writes_html) write_file("--html", options.html_file, "", std::ios::app);

  BenchReport report{.workers = run.comm.world_size(),
                     .jobs = options.jobs,
                     .machines = count_machines(run.all_ranks),
                     .gpus_per_node = run.backend.gpus_per_node(),
                     .own_pool = own_pool};
  run.nodes = ranks_by_node(run.comm, run.backend);
  run.crosses_wire = run.nodes.size() != 1 && run.comm.world_size() > 1;
  const std::vector<ReducerTraffic> at_start = run.backend.traffic();
  report.reducers = sum_traffic(run.all_ranks, at_start, at_start);
  if (options.duration) {
    const size_t timings = calls.size() * (options.in_place_only && !options.replay ? 1 : 2);
    run.seconds_each = options.duration->count() / static_cast<double>(timings) / options.cycles;
  }
  if (prints_table) print(table_preamble(options, report));
  for (int cycle = 0; cycle < options.cycles; ++cycle) {
    for (const Collective& call : calls) {
      add_row(report, measure(call, run));
      run.progress.clear();
      if (prints_table) print(table_last_row(report));
    }
  }
  const ResultRow& largest = *std::ranges::max_element(report.rows, {}, &ResultRow::bytes);
  report.generator = examine_generator(run, largest, report.machines, report.reducers);
  run.progress.clear();
  if (writes_json) write_file("-J/--output_file", options.json_file, to_json(options, report));
  if (writes_html) write_file("--html", options.html_file, to_html(options, report));
  if (reports) print(options.json ? to_json(options, report) : table_footer(options, report));
  run.all_ranks.barrier();  // rank 0 must report first: a launcher ends it once another rank fails
  if (report.wrong != 0) throw std::runtime_error(cat(report.wrong, " values were wrong"));
}

Communicator join_own_job(Options join_options, Communicator& all_ranks, int workers) {
  const std::string name = cat(agree_on_name(all_ranks), "-job-", all_ranks.rank() / workers);
  join_options.job = name.c_str();
  join_options.rank = all_ranks.rank() % workers;
  join_options.world_size = workers;
  return Communicator(join_options);
}

int bench(BenchOptions options) {
  if (options.servers) setenv(config::kSettings.servers.name, options.servers->c_str(), 1);
  if (options.wire_flag) setenv(config::kSettings.wire.name, cat(name_of(*options.wire_flag)).c_str(), 1);
  options.wire = config::kSettings.wire.read();
  prepare_replay(options);
  require(!options.cuda || options.jobs == 1, "--jobs cannot be used with --cuda");
  const bool own_pool = !pool_is_named();
  auto placement = config::placement_from_environment();
  // A shell under `srun --pty` is rank 0 of 1, and may start workers of its own.
  if (placement && placement->world_size == 1 && (own_pool || options.workers)) placement.reset();
  if (placement) {
    const std::string rank =
        cat("the environment makes this rank ", placement->rank, " of ", placement->world_size);
    require(!own_pool, rank,
            ", but names no pool; set ALLSUM_SERVERS, or put `allsum run --` before the launcher");
    require(!options.reducers, "--reducers cannot be used: ", rank);
    require(!options.workers || *options.workers * options.jobs == placement->world_size,
            "--workers cannot be used: ", rank);
    require(placement->world_size % options.jobs == 0, "--jobs must divide the ranks evenly: ", rank);
  }
  const int workers =
      placement ? placement->world_size / options.jobs : options.workers.value_or(kDefaultWorkers);
  const int ranks = workers * options.jobs;
  require(ranks <= static_cast<int>(proto::kMaxRanks), "--jobs times --workers is above ", proto::kMaxRanks);
  const std::vector<Collective> calls = list_calls(options, workers);
  const size_t bytes = memory_needed(options, calls, workers);
  if (!options.cuda) require_memory(bytes, placement ? 1 : ranks);

  Options join_options;
  // The pool is what is measured, so each rank loads it as a host would, and nothing takes a share from it.
  join_options.host_id = join_options.own_reducers = "";
  if (options.timeout) join_options.timeout_seconds = options.timeout->count();
  if (!placement && !options.timeout && !config::kSettings.timeout.text()) {
    join_options.join_timeout_seconds = kLocalJoinSeconds;
  }
  // These outlive `body`, so that a rank that throws prints its reason before its peers see it leave.
  std::optional<Communicator> all_ranks, own_job;
  std::unique_ptr<BenchBackend> backend;
  const auto body = [&] {
    all_ranks.emplace(join_options);
    Communicator& comm =
        options.jobs == 1 ? *all_ranks : own_job.emplace(join_own_job(join_options, *all_ranks, workers));
    backend =
        options.cuda ? make_cuda_backend(join_options, !placement, bytes) : make_host_backend(comm, bytes);
    run_rank({options, *backend, comm, *all_ranks}, calls, own_pool);
    backend.reset();
    own_job.reset();
    all_ranks.reset();
    return 0;
  };
  return placement ? body() : launch({.ranks = ranks, .reducers = options.reducers, .body = body});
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
          "  allsum bench --servers r0,r1 --model gpt-2      a model's steps; also try --duration and "
          "--jobs\n"
          "  mpirun -n 8 allsum bench --servers r0,r1        one worker each; also under torchrun or srun",
      .flags = bench_flags(*options),
      .run = [options](const std::vector<std::string>&) { return bench(*options); }};
}

}  // namespace allsum::cli
