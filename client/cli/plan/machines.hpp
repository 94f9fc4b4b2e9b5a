// Machine types: machine-types.csv, which is built in, or the user's own file.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/cli/input/quantity.hpp"
#include "client/cli/input/text_file.hpp"

namespace allsum::cli {

inline constexpr int kMostDevices = 4096;  // CPUs or GPUs in a machine

struct MachineType {
  std::string name;  // a cloud's machine type, and after a + whatever tells its variants apart
  double gbps = 0;   // of one card, over TCP
  std::optional<Price> price;
  std::optional<Price> spot_price;
  bool is_spot = false;  // `price` is then the spot price
  double ring_gbps = 0;  // of all the cards that NCCL can use; 0 if there is one
  std::string fabric;    // what NCCL can use in place of TCP, such as EFA
  std::string cloud;     // in lower case
  int cpus = 0;          // 0 if unknown
  int gpus = 0;
  std::string accelerator;  // as Vertex AI names it
  std::string date;         // of the price, as the file has it

  std::string type() const { return name.substr(0, name.find('+')); }
  std::optional<double> hourly_price() const { return price ? std::optional(price->per_hour) : std::nullopt; }
  MachineType on_spot() const;
};

TextFile built_in_machines();
std::vector<MachineType> read_machines(const TextFile& file);

// Throws std::invalid_argument with the nearest names.
MachineType find_machine(const std::vector<MachineType>& machines, std::string_view flag,
                         std::string_view name);

// Throws std::invalid_argument if the two prices name different currencies. `remedy` ends the message.
void require_same_currency(const MachineType& one, const MachineType& other, std::string_view remedy);

bool may_share_cloud(const MachineType& one, const MachineType& other);

// The type in the workers' cloud with the most bandwidth for its price. Among equals it is the fastest, which
// makes the pool smaller: every worker connects to every reducer.
MachineType best_reducer(const std::vector<MachineType>& machines, const MachineType& worker, bool spot);

}  // namespace allsum::cli
