#include "client/cli/bench/replay.hpp"

#include <unistd.h>

#include <algorithm>

#include "client/cli/command.hpp"
#include "client/cli/input/csv.hpp"
#include "client/cli/input/names.hpp"
#include "client/cli/input/quantity.hpp"

namespace allsum::cli {
namespace {

constexpr uint64_t kFirstBucketBytes = uint64_t{1} << 20;  // as in PyTorch
// The assumed GPU speed, about a third of an A100's peak in bf16. --compute-time replaces the assumption.
constexpr double kFlopsPerSecond = 100e12;
constexpr double kBackwardOverForward = 2;

// A list of sizes with no headings and no gaps. `place` starts each one's name in messages.
std::vector<CsvRow> bare_sizes(std::string_view text, char separator, const std::string& place) {
  std::vector<CsvRow> rows;
  int number = 0;
  for (const std::string_view part : split_at(separator, text)) {
    const CsvCell size{cat(place, ++number), std::string(config::trim(part))};
    if (!size.text.empty() && !size.text.starts_with('#')) rows.push_back({size, {}});
  }
  return rows;
}

std::vector<CsvRow> rows_of(const std::string& source) {
  const bool listed = source.find_first_of(kDigits) == 0 && access(source.c_str(), F_OK) != 0;
  if (listed && source.find(',') != std::string::npos && with_plain_number("--buckets", source) != source) {
    config::reject("--buckets", source,
                   "a unit after each size, since these commas could be within one number");
  }
  if (listed) return bare_sizes(source, ',', "--buckets names no file, and its size ");

  const TextFile file = read_text_file("--buckets", source);
  const auto rows = read_csv(file, {{.names = {"size", "bytes", "bucket_size"},
                                     .required = true,
                                     .numeric = true,
                                     .summed_as = config::Dimension::kBytes},
                                    {.names = {"gap", "compute"}, .numeric = true}});
  return rows ? *rows : bare_sizes(file.text, '\n', file.name + " has no heading `size`, and its line ");
}

}  // namespace

uint64_t StepReplay::count() const {
  uint64_t sum = 0;
  for (const Bucket& bucket : buckets) sum += bucket.count;
  return sum;
}

double StepReplay::compute_seconds() const {
  double sum = 0;
  for (const Bucket& bucket : buckets) sum += bucket.gap;
  return sum;
}

void StepReplay::set_compute_seconds(double seconds) {
  if (compute_seconds() == 0) {
    for (Bucket& bucket : buckets) bucket.gap = kBackwardOverForward * static_cast<double>(bucket.count);
    buckets[0].gap += static_cast<double>(count());
  }
  const double factor = seconds / compute_seconds();
  for (Bucket& bucket : buckets) bucket.gap *= factor;
}

StepReplay replay_of(const Model& model, uint64_t element_bytes, uint64_t bucket_bytes) {
  StepReplay replay{model.name, {{}}};
  for (size_t i = model.tensors.size(); i-- > 0;) {
    const uint64_t full =
        replay.buckets.size() == 1 ? std::min(kFirstBucketBytes, bucket_bytes) : bucket_bytes;
    if (replay.buckets.back().count * element_bytes >= std::max<uint64_t>(full, 1))
      replay.buckets.emplace_back();
    const double forward = model.tensors[i].forward_flops / kFlopsPerSecond;
    replay.buckets.front().gap += forward;
    replay.buckets.back().gap += kBackwardOverForward * forward;
    replay.buckets.back().count += model.tensors[i].parameters;
  }
  return replay;
}

StepReplay read_replay(const std::string& source, uint64_t element_bytes) {
  StepReplay replay{source};
  for (const CsvRow& row : rows_of(source)) {
    const CsvCell &size = row[0], &gap = row[1];
    const uint64_t bytes = parse_size(size.place, size.text);
    if (bytes == 0) config::reject(size.place, size.text, "a size above zero");
    replay.buckets.push_back({(bytes + element_bytes - 1) / element_bytes,
                              gap.text.empty() ? 0 : parse_seconds_with_unit(gap.place, gap.text)});
  }
  require(!replay.buckets.empty() && replay.buckets.size() <= 100'000, "--buckets: ", quote(source),
          " must list from 1 to 100000 sizes");
  return replay;
}

}  // namespace allsum::cli
