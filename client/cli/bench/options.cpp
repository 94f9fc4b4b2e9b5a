#include "client/cli/bench/options.hpp"

#include <algorithm>

#include "client/cli/input/names.hpp"
#include "client/cli/input/quantity.hpp"
#include "client/cli/input/wire.hpp"
#include "common/config/endpoint.hpp"
#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

using Names = std::span<const std::string_view>;
using Text = std::string_view;

constexpr int kMillion = 1'000'000;
constexpr uint64_t kDefaultBytes = uint64_t{32} << 20;
constexpr uint64_t kDefaultBucketBytes = uint64_t{25} << 20;  // as in PyTorch
constexpr size_t kMaxRows = 100'000;

// Takes one of `names`, several between commas, or "all". `find` replaces the lookup, to allow aliases.
template <class Enum>
auto take_choices(std::vector<Enum>& target, Names names, std::optional<Enum> (*find)(Text) = nullptr) {
  return [&target, names, find](Text name, Text text) {
    target.clear();
    for (const Text part : split_at(',', text)) {
      if (plain_name(part) == "all") {
        for (size_t i = 0; i < names.size(); ++i) target.push_back(static_cast<Enum>(i));
      } else if (const auto choice = find != nullptr ? find(part) : find_name<Enum>(names, part)) {
        target.push_back(*choice);
      } else {
        std::string choices;
        for (const Text each : names) choices += cat(each, ", ");
        config::reject(name, part, choices + "or all");
      }
    }
  };
}

uint64_t parse_call_size(Text name, Text text) {
  const uint64_t bytes = parse_size(name, text);
  if (bytes > uint64_t{1} << 40) config::reject(name, text, "at most 1T");
  return bytes;
}

// A flag of nccl-tests that means nothing here. It is accepted so that their command lines run unchanged.
Flag ignored_flag(const std::string& names, int value, const std::string& why) {
  return {names, cat(value), cat("Only ", value, ": ", why), [value, why](Text name, Text text) {
            if (config::trim(text) != cat(value)) config::reject(name, text, cat(value, ", since ", why));
          }};
}

std::vector<uint64_t> list_sizes(const BenchOptions& options) {
  if (options.replay) return {options.replay->count() * proto::size_of(options.dtypes[0])};
  if (!options.listed_sizes.empty()) {
    require(!options.min_bytes && !options.max_bytes, "give --sizes or -b and -e, not both");
    return options.listed_sizes;
  }
  const uint64_t first =
      options.min_bytes.value_or(std::min(kDefaultBytes, options.max_bytes.value_or(kDefaultBytes)));
  const uint64_t last = options.max_bytes.value_or(std::max(kDefaultBytes, first));
  require(first <= last, "-b (", first, " bytes) is above -e (", last, " bytes)");
  std::vector<uint64_t> sizes;
  const auto factor = static_cast<uint64_t>(options.step_factor);
  for (uint64_t size = first; size <= last && sizes.size() <= kMaxRows;) {
    sizes.push_back(size);
    size = factor > 1 ? std::max<uint64_t>(size * factor, 1) : size + options.step_bytes;
  }
  return sizes;
}

std::vector<Flag> nccl_tests_flags(BenchOptions& o) {
  return {
      {"-b,--minbytes", "SIZE", "First size (32M)", take_with(o.min_bytes, parse_call_size)},
      {"-e,--maxbytes", "SIZE", "Last size (32M)", take_with(o.max_bytes, parse_call_size)},
      {"-i,--stepbytes", "SIZE", "Step between sizes (1M)",
       [&o](Text name, Text text) {
         o.step_bytes = parse_call_size(name, text);
         if (o.step_bytes == 0) config::reject(name, text, "a size above zero");
       }},
      {"-f,--stepfactor", "N", "Factor between sizes, in place of a step",
       take_integer(o.step_factor, 1, kMillion)},
      {"-d,--datatype", "NAMES", "float (default), half, bfloat16, double, int32, ..., or all",
       take_choices(o.dtypes, kNcclTypeNames, find_dtype)},
      {"-o,--op", "NAMES", "sum (default), prod, max, min, avg, or all",
       take_choices(o.ops, proto::kOpNames)},
      {"-r,--root", "RANK", "Root of broadcast and reduce (0), or all",
       [&o](Text name, Text text) {
         o.root.reset();
         if (plain_name(text) != "all") take_integer(o.root, 0, proto::kMaxRanks - 1)(name, text);
       }},
      {"-n,--iters", "N", "Timed iterations (20)", take_integer(o.iterations, 1, 100 * kMillion)},
      {"-w,--warmup_iters", "N", "Iterations before those (1)", take_integer(o.warmups, 0, kMillion)},
      {"-m,--agg_iters", "N", "Calls in flight in an iteration, each with its own buffers (1)",
       take_integer(o.calls_per_iteration, 1, kMillion)},
      {"-N,--run_cycles", "N", "Times to run the whole table (1)", take_integer(o.cycles, 1, kMillion)},
      {"-c,--check", "N", "Iterations whose results are checked (1)", take_integer(o.checks, 0, kMillion)},
      {"-z,--blocking", "0|1|3", "1 or 3 puts an untimed barrier before each iteration (0)",
       [&o](Text name, Text text) {
         const Text mode = config::trim(text);
         if (mode != "0" && mode != "1" && mode != "3") config::reject(name, text, "0, 1 or 3");
         o.blocking = mode != "0";
       }},
      {"-a,--average", "0..3", "Whose time: 0 rank 0's, 1 the mean (default), 2 the least, 3 the greatest",
       [&o](Text name, Text text) {
         constexpr std::optional<allsum_op> kOps[] = {std::nullopt, ALLSUM_AVG, ALLSUM_MIN, ALLSUM_MAX};
         o.across_ranks = kOps[config::parse_integer(name, text, 0, 3)];
       }},
      {"-T,--timeout", "TIME", "In place of ALLSUM_TIMEOUT", take_with(o.timeout, config::parse_duration)},
      {"-J,--output_file", "FILE", "Write the JSON to a file as well", take_with(o.json_file, parse_path)},
      ignored_flag("-t,--nthreads", 1, "each rank is a process"),
      ignored_flag("-g,--ngpus", 1, "each rank is a process"),
      ignored_flag("-p,--parallel_init", 0, "each rank is a process"),
      ignored_flag("-G,--cudagraph", 0, "calls are not captured in graphs"),
      ignored_flag("-R,--local_register", 0, "buffers need no registration"),
      ignored_flag("-C,--report_cputime", 0, "times are those of whole calls"),
  };
}

}  // namespace

std::vector<Flag> bench_flags(BenchOptions& o) {
  std::vector<Flag> flags = {
      {"--workers", "N", "Ranks to run on this machine (4)", take_integer(o.workers, 1, proto::kMaxRanks)},
      {"--reducers", "K", "Reducers to start if no pool is named (2)",
       take_integer(o.reducers, 1, proto::kMaxReducers)},
      {"--servers", "LIST", "The pool, in place of ALLSUM_SERVERS",
       [&o](Text name, Text text) {
         config::parse_pool(name, text);
         o.servers = text;
       }},
      {"--wire", "NAME", "exact, bf16, fp16 or int8, in place of ALLSUM_WIRE",
       take_with(o.wire_flag, parse_wire)},
      {"--cuda", "", "Keep the buffers on GPUs, one for each rank", turn_on(o.cuda)},
      {"--collective", "NAMES",
       "all-reduce (default), reduce-scatter, all-gather, broadcast, reduce, barrier, all",
       take_choices(o.kinds, proto::kKindNames)},
      {"--sizes", "LIST", "Sizes between commas, in place of -b and -e",
       [&o](Text name, Text text) {
         for (const Text part : split_at(',', text)) {
           if (part.size() >= 3 && part[0] == '0' && part[1] >= '0' && part[1] <= '9') {
             config::reject(name, text, "commas between sizes only, and none within a number");
           }
           o.listed_sizes.push_back(parse_call_size(name, part));
         }
       }},
      {"--in-place", "", "Skip the out-of-place calls, which halves the memory", turn_on(o.in_place_only)},
      {"--seed", "N", "Chooses the values; the same on every rank (0)", take_integer(o.seed, 0, INT32_MAX)},
      {"--model", "NAME", cat("Replay the training step of ", kModelNames), take_with(o.model, parse_model)},
      {"--bucket-size", "SIZE", "For --model (25M)", take_with(o.bucket_bytes, parse_call_size)},
      {"--buckets", "FILE|LIST", "Or your own: a table of size and gap, or sizes between commas",
       take_with(o.buckets, parse_path)},
      {"--compute-time", "TIME", "The replayed step's compute, which is spread over its gaps",
       take_with(o.compute_seconds, parse_seconds)},
      {"--duration", "TIME", "Run for this long, in place of -n",
       take_with(o.duration, config::parse_duration)},
      {"--jobs", "J", "Jobs at once, each with --workers ranks (1)",
       take_integer(o.jobs, 1, proto::kMaxRanks)},
      {"--link-gbps", "RATE", "This machine's link, to compare with", take_with(o.link_gbps, parse_gbps)},
      {"--no-probe", "", "Do not load each reducer alone afterwards, which finds the bottleneck",
       turn_on(o.skip_probe)},
      {"--html", "FILE", "Write a page with charts as well", take_with(o.html_file, parse_path)},
      {"--json", "", "Print JSON in place of the table", turn_on(o.json)},
  };
  std::ranges::move(nccl_tests_flags(o), std::back_inserter(flags));
  return flags;
}

void prepare_replay(BenchOptions& o) {
  require(!o.bucket_bytes || o.model, "--bucket-size needs --model");
  require(!o.compute_seconds || o.model || o.buckets, "--compute-time needs --model or --buckets");
  if (!o.model && !o.buckets) return;
  require(!o.model || !o.buckets, "give --model or --buckets, not both");
  require(
      !o.min_bytes && !o.max_bytes && o.listed_sizes.empty() && o.calls_per_iteration == 1 &&
          o.dtypes.size() == 1 && o.ops.size() == 1 && o.kinds == std::vector{proto::Kind::kAllReduce},
      "a replay is all-reduces of one type and operator, so it takes no -b, -e, --sizes, -m or --collective");
  const size_t element = proto::size_of(o.dtypes[0]);
  o.replay = o.model ? replay_of(*o.model, element, o.bucket_bytes.value_or(kDefaultBucketBytes))
                     : read_replay(*o.buckets, element);
  if (o.compute_seconds) o.replay->set_compute_seconds(*o.compute_seconds);
  o.in_place_only = true;
}

std::vector<Collective> list_calls(const BenchOptions& options, int world_size) {
  if (options.root >= world_size) {
    config::reject("-r/--root", cat(*options.root), cat("a rank below ", world_size, ", or all"));
  }
  const std::vector<uint64_t> sizes = list_sizes(options);
  std::vector<Collective> calls;
  const auto add_sizes = [&](Collective call) {
    call.count = 1;
    const size_t unit = whole_bytes(call, world_size);
    for (const uint64_t size : sizes) {
      call.count = size / unit;
      calls.push_back(call);
    }
    require(calls.size() <= kMaxRows, "these flags ask for over ", kMaxRows, " rows; use -f or a larger -i");
  };
  for (const proto::Kind kind : options.kinds) {
    if (kind == proto::Kind::kBarrier) {
      calls.push_back({.kind = kind});
      continue;
    }
    const int first_root = has_root(kind) ? options.root.value_or(0) : 0;
    const int last_root = has_root(kind) ? options.root.value_or(world_size - 1) : 0;
    for (const proto::Dtype dtype : options.dtypes) {
      for (const proto::Op op : proto::reduces(kind) ? options.ops : std::vector{proto::Op::kSum}) {
        for (int root = first_root; root <= last_root; ++root) add_sizes({kind, dtype, op, root});
      }
    }
  }
  return calls;
}

}  // namespace allsum::cli
