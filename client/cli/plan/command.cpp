// allsum plan's flags, and how they become a PlanInput.
#include "client/cli/command.hpp"

#include <algorithm>
#include <memory>
#include <numeric>

#include "client/cli/input/models.hpp"
#include "client/cli/input/names.hpp"
#include "client/cli/input/quantity.hpp"
#include "client/cli/input/wire.hpp"
#include "client/cli/plan/report.hpp"
#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

using Text = std::string_view;

constexpr double kDefaultLatency = 50e-6;

struct MachineFlags {
  std::optional<std::string> type;
  std::vector<double> gbps;  // one for all machines, or one for each
  std::optional<Price> price;
  std::optional<int> cpus, gpus;
  bool spot = false;
};

struct PlanOptions {
  std::optional<int> workers, reducers;
  MachineFlags worker, reducer;
  double latency = kDefaultLatency;
  std::optional<std::string> machines_file, calibration_file, html_file;
  std::optional<uint64_t> bytes;
  std::optional<Model> model;
  std::optional<double> parameters, step_seconds, compute_seconds, overlap, ring_gbps;
  std::optional<proto::Dtype> dtype, param_dtype;
  Parallelism parallelism = Parallelism::kDdp;
  std::optional<Backend> backend;
  std::optional<proto::Wire> wire;
  bool no_own_reducers = false, wants_cheapest = false, json = false, list_machines = false;
  std::string (*emit)(const Plan&) = nullptr;
};

std::string as_typed(Text, Text text) { return std::string(text); }

proto::Dtype parse_gradient_type(Text name, Text text) {
  if (const auto dtype = find_dtype(text)) return *dtype;
  config::reject(name, text, "fp32, bf16, fp16, fp8 or fp64");
}

Parallelism parse_parallelism(Text name, Text text) {
  if (plain_name(text) == "hsdp") return Parallelism::kHybrid;
  if (const auto found = find_name<Parallelism>(kParallelismNames, text)) return *found;
  config::reject(name, text, "ddp, fsdp or hybrid");
}

Backend parse_backend(Text name, Text text) {
  if (const auto found = find_name<Backend>(kBackendNames, text)) return *found;
  config::reject(name, text, "nccl or allsum");
}

auto parse_platform(Text name, Text text) {
  if (text == "vertex") return to_vertex_job;
  if (text == "kubernetes") return to_kubernetes;
  if (text == "slurm") return to_slurm_job;
  config::reject(name, text, "vertex, kubernetes or slurm");
}

// "32", or "4x32+16" for five machines. A comma is refused, since "32,16" could be one rate or two.
std::vector<double> parse_rates(Text name, Text text) {
  if (text.find(',') != Text::npos)
    config::reject(name, text, "no comma: 2.5 for a fraction, 4x32+16 for unequal machines");
  std::vector<double> rates;
  for (const Text part : split_at('+', text)) {
    const size_t times = part.find('x');
    const auto count =
        times == Text::npos ? 1 : config::parse_integer(name, part.substr(0, times), 1, proto::kMaxReducers);
    rates.insert(rates.end(), static_cast<size_t>(count), parse_gbps(name, part.substr(times + 1)));
  }
  if (rates.size() > proto::kMaxReducers)
    config::reject(name, text, cat("at most ", proto::kMaxReducers, " reducers"));
  return rates;
}

// A figure from the flags replaces the machine type's own.
MachineType overridden(MachineType machine, const MachineFlags& flags) {
  if (flags.spot) machine = machine.on_spot();
  machine.cpus = flags.cpus.value_or(machine.cpus);
  machine.gpus = flags.gpus.value_or(machine.gpus);
  if (!flags.gbps.empty())
    machine.gbps = std::reduce(flags.gbps.begin(), flags.gbps.end()) / static_cast<double>(flags.gbps.size());
  if (flags.price) {
    machine.price = flags.price;
    machine.date.clear();
  }
  return machine;
}

TextFile machines_file(const PlanOptions& options) {
  return options.machines_file ? read_text_file("--machines", *options.machines_file) : built_in_machines();
}

void choose_machines(PlanOptions options, PlanInput& input) {
  const std::vector<MachineType> machines = read_machines(machines_file(options));
  if (options.worker.type) input.worker = find_machine(machines, "--worker-type", *options.worker.type);
  if (input.worker.spot_price && !input.worker.price && !options.worker.price && !options.worker.spot) {
    options.worker.spot = true;
    input.notes.push_back(cat(input.worker.name, " has only a spot price, so this plan is as with --spot."));
  }
  options.reducer.spot |= options.worker.spot;
  if (options.reducer.type) {
    input.reducer = find_machine(machines, "--reducer-type", *options.reducer.type);
    require(may_share_cloud(input.worker, input.reducer), "--worker-type is on ", input.worker.cloud,
            " and --reducer-type on ", input.reducer.cloud, "; a pool must be on its workers' network");
  } else if (options.worker.type && options.reducer.gbps.empty()) {
    input.reducer = best_reducer(machines, input.worker, options.reducer.spot);
    input.notes.push_back(
        cat("Of the known types, ", input.reducer.name, " gives the most bandwidth for its price."));
  }
  input.worker = overridden(input.worker, options.worker);
  input.reducer = overridden(input.reducer, options.reducer);
  for (const MachineType* machine : {&input.worker, &input.reducer}) {
    if (!machine->name.empty() && !machine->price)
      input.notes.push_back(
          cat("No ", machine->is_spot ? "spot " : "", "price is known for ", machine->name, "."));
  }
  require(input.worker.hourly_price() != 0.0, "a worker's price must be above zero");
  require_same_currency(input.worker, input.reducer,
                        "give --worker-price and --reducer-price in one currency");
}

void fill_hardware(const PlanOptions& options, PlanInput& input) {
  Hardware& hardware = input.hardware;
  hardware = {.worker_gbps = input.worker.gbps,
              .reducer_gbps = input.reducer.gbps,
              .latency = options.latency,
              .worker_cpus = input.worker.cpus,
              .reducer_cpus = input.reducer.cpus,
              .worker_price = input.worker.hourly_price(),
              .reducer_price = input.reducer.hourly_price()};
  if (options.calibration_file) {
    input.measured = read_bench_results(read_text_file("--calibrate", *options.calibration_file));
    calibrate(input);
    hardware.workers = input.measured->machines > 1 ? input.measured->machines : input.measured->workers;
  }
  hardware.workers = options.workers.value_or(hardware.workers);
  require(hardware.workers > 0,
          "give --workers, the number of machines that train; `allsum plan --help` has examples");
  require(hardware.workers > 1, "one worker machine sends nothing over the network, so it needs no pool");
  require(hardware.worker_gbps > 0, "give --worker-type or --worker-gbps");
  hardware.ring_gbps = std::max(hardware.worker_gbps, options.ring_gbps.value_or(input.worker.ring_gbps));
  require(hardware.ring_gbps == options.ring_gbps.value_or(hardware.ring_gbps),
          "--ring-gbps is below the workers' link of ", show_gbps(hardware.worker_gbps),
          "; lower --worker-gbps too");
  if (hardware.reducer_gbps == 0) {
    hardware.reducer_gbps = hardware.worker_gbps;
    input.notes.emplace_back("Reducers are taken to have the workers' links. Give --reducer-gbps if not.");
  }

  const std::vector<double>& listed = options.reducer.gbps;
  input.reducers = options.reducers;
  hardware.fastest_reducer_gbps = hardware.reducer_gbps;
  if (const auto count = static_cast<int>(listed.size()); count > 1) {
    require(options.reducers.value_or(count) == count, "--reducer-gbps lists ", count,
            " reducers, and --reducers does not agree");
    input.reducers = count;
    hardware.fastest_reducer_gbps *= std::ranges::max(listed) / input.reducer.gbps;
    input.notes.emplace_back(
        "The reducers' rate is their mean, since each gets a share that fits its speed.");
  }
}

void fill_gradients(const PlanOptions& options, PlanInput& input) {
  Workload& work = input.workload;
  require(!options.parameters || !options.model, "give --params or --model, not both");
  const std::optional<double> parameters =
      options.model ? static_cast<double>(options.model->parameters) : options.parameters;
  require(!options.bytes || !parameters, "give --bytes, or --params or --model, not both");
  require(options.bytes || parameters,
          "give the gradients' size: --bytes 16M, --params 340M or --model bert-large");
  require(options.bytes != 0U, "--bytes must be above zero");
  work.dtype = options.dtype.value_or(proto::Dtype::kFloat32);
  work.wire = options.wire.value_or(proto::Wire::kExact);
  work.bytes = options.bytes ? static_cast<double>(*options.bytes)
                             : *parameters * static_cast<double>(size_of(work.dtype));
  work.parallelism = options.parallelism;
  require(!options.param_dtype || work.is_fsdp(),
          "--param-dtype needs --parallelism fsdp, since only that sends weights between machines");
  if (work.is_fsdp()) {
    work.weight_bytes = work.bytes * static_cast<double>(size_of(options.param_dtype.value_or(work.dtype))) /
                        static_cast<double>(size_of(work.dtype));
  }
  if (options.bytes && options.dtype && !options.param_dtype && work.wire == proto::Wire::kExact)
    input.notes.emplace_back("--dtype changes nothing here, since --bytes is the size as it is sent.");
  // ALLSUM_WIRE is no default, since --bytes or --dtype may already allow for it.
  if (const auto named = config::kSettings.wire.text();
      named && !options.wire && plain_name(*named) != "exact")
    input.notes.emplace_back("ALLSUM_WIRE is set here, but a plan allows for a wire only with --wire.");
}

// A program on NCCL needs no change, so that is the default wherever the plugin can do the work.
void choose_backend(const PlanOptions& options, PlanInput& input) {
  Workload& work = input.workload;
  const bool is_int8 = work.wire_taken() == proto::Wire::kInt8;
  input.backend = options.backend.value_or(work.is_fsdp() || is_int8 ? Backend::kAllsum : Backend::kNccl);
  if (is_int8 && input.backend == Backend::kNccl) {
    work.wire = proto::Wire::kBf16;
    input.notes.emplace_back("The NCCL plugin takes the int8 wire for bf16, so this plan does too.");
  }
}

void fill_step(const PlanOptions& options, PlanInput& input) {
  Workload& work = input.workload;
  require(!options.step_seconds || !options.compute_seconds, "give --step-time or --compute-time, not both");
  require(!options.overlap || options.step_seconds || options.compute_seconds,
          "--overlap needs --step-time or --compute-time");
  work.overlap = options.overlap.value_or(0);
  work.compute = options.compute_seconds;
  if (options.step_seconds) {
    const double ring = estimate(input.hardware, work, {}).allreduce_seconds;
    require(*options.step_seconds >= ring, "--step-time is ", show_seconds(*options.step_seconds),
            ", but a ring's traffic alone takes ", show_seconds(ring),
            " here; check the size, --dtype and the workers' rate");
    work.compute = compute_within(*options.step_seconds, ring, work.overlap);
  }
}

int plan(const PlanOptions& options) {
  if (options.list_machines) {
    const TextFile file = machines_file(options);
    read_machines(file);
    print(file.text);
    return 0;
  }
  require(!options.json || options.emit == nullptr, "give --json or --emit, not both");
  PlanInput input{.has_own_reducers = !options.no_own_reducers, .wants_cheapest = options.wants_cheapest};
  choose_machines(options, input);
  fill_hardware(options, input);
  fill_gradients(options, input);
  choose_backend(options, input);
  const int ranks = input.hardware.workers * std::max(1, input.worker.gpus);
  require(input.backend != Backend::kAllsum || ranks <= static_cast<int>(proto::kMaxRanks), "this job has ",
          ranks, " ranks, and allsum's own backend takes ", proto::kMaxRanks,
          "; the NCCL plugin counts only machines");
  fill_step(options, input);
  if (input.measured) compare_wires(input);
  require(!input.reducers || !options.wants_cheapest,
          "--goal cheapest chooses the pool, so it cannot judge a given one");

  const Plan result = make_plan(input);
  const std::string output = options.emit != nullptr ? options.emit(result)
                             : options.json          ? to_json(result)
                                                     : to_text(result);
  if (options.html_file) write_file("--html", *options.html_file, to_html(result));
  if (options.emit != nullptr) {
    for (const std::string& line : describe_caveats(result)) say(line);
  }
  print(output);
  return 0;
}

std::vector<Flag> plan_flags(PlanOptions& o) {
  return {
      {"--workers", "N", "Machines that train, however many GPUs each has",
       take_integer(o.workers, 1, proto::kMaxRanks)},
      {"--worker-type", "TYPE", "Their machine type, such as a2-highgpu-8g",
       take_with(o.worker.type, as_typed)},
      {"--worker-gbps", "RATE",
       "Their link over TCP, or the slowest one's: 100 (Gbit/s), 200 Mbit/s, 12.5 GB/s",
       [&o](Text name, Text text) { o.worker.gbps = {parse_gbps(name, text)}; }},
      {"--ring-gbps", "RATE", "All the cards that NCCL's ring uses, if that is more",
       take_with(o.ring_gbps, parse_gbps)},
      {"--worker-cpus", "N", "Their cores, which bound the rate",
       take_integer(o.worker.cpus, 1, kMostDevices)},
      {"--worker-gpus", "N", "Their GPUs", take_integer(o.worker.gpus, 1, kMostDevices)},
      {"--worker-price", "PRICE", "Of one for an hour: 29.4, $29.4, 27 EUR",
       take_with(o.worker.price, parse_price)},
      {"--reducers", "K", "Judge this pool, in place of recommending one",
       take_integer(o.reducers, 1, proto::kMaxReducers)},
      {"--reducer-type", "TYPE", "Their machine type (the most bandwidth for its price)",
       take_with(o.reducer.type, as_typed)},
      {"--reducer-gbps", "RATE", "Their link, or 4x32+16 to judge a pool of unequal ones",
       take_with(o.reducer.gbps, parse_rates)},
      {"--reducer-cpus", "N", "Their cores, which bound the rate",
       take_integer(o.reducer.cpus, 1, kMostDevices)},
      {"--reducer-price", "PRICE", "Of one for an hour", take_with(o.reducer.price, parse_price)},
      {"--spot", "", "Rent all machines at their spot prices", turn_on(o.worker.spot)},
      {"--spot-reducers", "", "Or only the reducers, which a job outlives", turn_on(o.reducer.spot)},
      {"--no-own-reducers", "", "The workers run no reducers, or a firewall keeps them apart",
       turn_on(o.no_own_reducers)},
      {"--latency", "TIME", "One way between machines (50us)", take_with(o.latency, parse_seconds_with_unit)},
      {"--bytes", "SIZE", "The gradients of one step", take_with(o.bytes, parse_size)},
      {"--params", "COUNT", "Or the model's parameters, such as 340M", take_with(o.parameters, parse_count)},
      {"--model", "NAME", cat("Or ", kModelNames), take_with(o.model, parse_model)},
      {"--dtype", "TYPE", "As gradients are summed: fp32 (default), bf16, fp16, fp8 or fp64",
       take_with(o.dtype, parse_gradient_type)},
      {"--parallelism", "NAME", "ddp (default), fsdp, or hybrid with the shards inside each machine",
       take_with(o.parallelism, parse_parallelism)},
      {"--param-dtype", "TYPE", "As FSDP gathers the weights (--dtype)",
       take_with(o.param_dtype, parse_gradient_type)},
      {"--backend", "nccl|allsum", "As init_process_group names it (nccl, or allsum for fsdp and int8)",
       take_with(o.backend, parse_backend)},
      {"--wire", "NAME", "The job's ALLSUM_WIRE: exact (default), bf16, fp16 or int8",
       take_with(o.wire, parse_wire)},
      {"--step-time", "TIME", "A step today, with a ring", take_with(o.step_seconds, parse_seconds)},
      {"--compute-time", "TIME", "Or a step on one machine", take_with(o.compute_seconds, parse_seconds)},
      {"--overlap", "SHARE", "Of the compute time, how much can hide the network's (0): 0.65 or 65%",
       take_with(o.overlap, parse_share)},
      {"--goal", "full|cheapest",
       "The smallest pool that fills the workers' links (default), or the cheapest step",
       [&o](Text name, Text text) {
         if (text != "full" && text != "cheapest") config::reject(name, text, "full or cheapest");
         o.wants_cheapest = text == "cheapest";
       }},
      {"--calibrate", "FILE", "Use what `allsum bench --json` measured",
       take_with(o.calibration_file, parse_path)},
      {"--machines", "FILE", "Your own machine types and prices", take_with(o.machines_file, parse_path)},
      {"--list-machines", "", "Print the machine types, in the form that --machines reads",
       turn_on(o.list_machines)},
      {"--json", "", "Print JSON in place of the text", turn_on(o.json)},
      {"--emit", "PLATFORM", "Print the job file for vertex, kubernetes or slurm in place of the text",
       take_with(o.emit, parse_platform)},
      {"--html", "FILE", "Write a page with charts as well", take_with(o.html_file, parse_path)},
  };
}

}  // namespace

Command plan_command() {
  const auto options = std::make_shared<PlanOptions>();
  return {.name = "plan",
          .summary = "Say how many reducers a job needs, and whether they pay.",
          .footer =
              "Examples:\n"
              "  allsum plan --workers 8 --worker-type a2-highgpu-8g --params 340M --dtype bf16 --step-time "
              "0.3s\n"
              "  allsum plan --workers 16 --worker-type g5.48xlarge --model llama-7b --parallelism fsdp\n"
              "  allsum plan --workers 16 --worker-gbps 25 --reducer-gbps 10 --reducers 24 --bytes 500M",
          .flags = plan_flags(*options),
          .run = [options](const std::vector<std::string>&) { return plan(*options); }};
}

}  // namespace allsum::cli
