#include "client/cli/plan/machines.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "client/cli/command.hpp"
#include "client/cli/input/csv.hpp"
#include "client/cli/plan/estimate.hpp"

namespace allsum::cli {
namespace {

std::string key_of(std::string_view name) {
  std::string key = config::lower_case(config::trim(name));
  std::ranges::replace(key, '_', '-');
  return key;
}

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t best = std::min({row[i] + 1, row[i - 1] + 1, diagonal + (c == to[i - 1] ? 0 : 1)});
      diagonal = std::exchange(row[i], best);
    }
  }
  return row.back();
}

int parse_device_count(const CsvCell& cell) {
  std::string_view text = cell.text;
  // A spreadsheet may show 8 as 8.00.
  if (const size_t last = text.find_last_not_of('0'); last != text.npos && text[last] == '.')
    text = text.substr(0, last);
  return text.empty() ? 0 : static_cast<int>(config::parse_integer(cell.place, text, 0, kMostDevices));
}

std::optional<Price> price_in(const CsvCell& cell) {
  if (cell.text.empty()) return std::nullopt;
  Price price = parse_price(cell.place, cell.text);
  if (price.currency.empty()) price.currency = currency_in(cell.heading);
  return price;
}

}  // namespace

MachineType MachineType::on_spot() const {
  MachineType spot = *this;
  spot.price = spot_price;
  spot.is_spot = true;
  return spot;
}

TextFile built_in_machines() {
  return {
      "the built-in machine types",
#include "client/cli/plan/machine-types.csv.inc"
  };
}

std::vector<MachineType> read_machines(const TextFile& file) {
  enum { kName, kRate, kPrice, kCpus, kGpus, kAccelerator, kDate, kSpotPrice, kRingRate, kFabric, kCloud };
  const auto rows =
      read_csv(file, {{.names = {"name", "machine", "machine_type", "type"}, .required = true},
                      {.names = {"gbps", "gbit/s", "rate", "bandwidth"},
                       .required = true,
                       .numeric = true,
                       .summed_as = config::Dimension::kGbps},
                      {.names = {"price", "price_per_hour", "usd/h"}, .required = true, .numeric = true},
                      {.names = {"cpus", "vcpus"}, .numeric = true},
                      {.names = {"gpus"}, .numeric = true},
                      {.names = {"accelerator"}},
                      {.names = {"date"}},
                      {.names = {"spot_price"}, .numeric = true},
                      {.names = {"ring_gbps"}, .numeric = true},
                      {.names = {"fabric"}},
                      {.names = {"cloud"}}});
  require(
      rows.has_value(), file.name,
      " has no line with the headings name, gbps and price; `allsum plan --list-machines` prints an example");
  std::vector<MachineType> machines;
  std::set<std::string> keys;
  for (const CsvRow& row : *rows) {
    if (row[kName].text.empty() || !keys.insert(key_of(row[kName].text)).second) {
      config::reject(row[kName].place, row[kName].text, "a name that no other line has");
    }
    MachineType& machine =
        machines.emplace_back(MachineType{row[kName].text, parse_gbps(row[kRate].place, row[kRate].text)});
    machine.price = price_in(row[kPrice]);
    // Price lists mark a type that has no spot price with a dash or "n/a".
    if (row[kSpotPrice].text.find_first_of(kDigits) != std::string::npos)
      machine.spot_price = price_in(row[kSpotPrice]);
    if (machine.spot_price && machine.spot_price->currency.empty())
      machine.spot_price->currency =
          machine.price ? machine.price->currency : currency_in(row[kPrice].heading);
    if (const CsvCell& rate = row[kRingRate]; !rate.text.empty())
      machine.ring_gbps = parse_gbps(rate.place, rate.text);
    machine.fabric = row[kFabric].text;
    machine.cloud = config::lower_case(row[kCloud].text);
    machine.cpus = parse_device_count(row[kCpus]);
    machine.gpus = parse_device_count(row[kGpus]);
    machine.accelerator = row[kAccelerator].text;
    machine.date = row[kDate].text;
  }
  return machines;
}

MachineType find_machine(const std::vector<MachineType>& machines, std::string_view flag,
                         std::string_view name) {
  const std::string key = key_of(name.substr(0, 200));
  std::vector<std::pair<size_t, std::string>> nearest;
  for (const MachineType& machine : machines) {
    const std::string other = key_of(machine.name);
    if (other == key) return machine;
    // A part of a name, such as "v100", counts as the nearest match.
    const bool part = cat(other, " ", key_of(machine.accelerator)).find(key) != std::string::npos;
    nearest.emplace_back(part ? 0 : edit_distance(key, other), machine.name);
  }
  std::ranges::sort(nearest);
  std::string names;
  for (size_t i = 0; i < std::min<size_t>(nearest.size(), 4); ++i)
    names += cat(i > 0 ? ", " : "", nearest[i].second);
  config::reject(flag, name,
                 cat("a known machine type. The nearest are ", names,
                     "; --list-machines has all, and any other needs only its link's rate"));
}

void require_same_currency(const MachineType& one, const MachineType& other, std::string_view remedy) {
  if (!one.price || !other.price || one.price->currency.empty() || other.price->currency.empty()) return;
  require(one.price->currency == other.price->currency, one.price->source, " is in ", one.price->currency,
          " and ", other.price->source, " is in ", other.price->currency, "; ", remedy);
}

bool may_share_cloud(const MachineType& one, const MachineType& other) {
  return one.cloud.empty() || other.cloud.empty() || one.cloud == other.cloud;
}

MachineType best_reducer(const std::vector<MachineType>& machines, const MachineType& worker, bool spot) {
  std::vector<MachineType> candidates;
  for (const MachineType& machine : machines) {
    if (machine.gpus == 0 && may_share_cloud(machine, worker) && (spot ? machine.spot_price : machine.price))
      candidates.push_back(spot ? machine.on_spot() : machine);
  }
  if (candidates.empty() && spot) return best_reducer(machines, worker, false).on_spot();
  require(!candidates.empty(), "no machine type has a price and no GPU; give --reducer-type");
  const auto cost = [](const MachineType& machine) {
    return machine.price->per_hour /
           std::min(machine.gbps, machine.cpus > 0 ? machine.cpus * kReducerCoreGbps : machine.gbps);
  };
  const MachineType with_currency =
      std::ranges::max(candidates, {}, [](const auto& machine) { return machine.price->currency; });
  MachineType best = std::ranges::min(candidates, {}, cost);
  const double least = cost(best);
  for (const MachineType& machine : candidates) {
    require_same_currency(with_currency, machine, "give all prices in one currency, or give --reducer-type");
    if (cost(machine) <= 1.01 * least && machine.gbps > best.gbps) best = machine;
  }
  return best;
}

}  // namespace allsum::cli
