// Machine types: machine-types.csv, which is built in, or the user's own file.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/cli/input/csv.hpp"

namespace allsum::cli {

struct MachineType {
  std::string name;  // a cloud's machine type, and after a + whatever tells its variants apart
  double gbps = 0;
  std::optional<double> price;  // an hour
  int cpus = 0;                 // 0 if unknown
  int gpus = 0;
  std::string accelerator;  // as Vertex AI names it
  std::string date;         // of the price, as the file has it

  std::string type() const { return name.substr(0, name.find('+')); }
};

TextFile built_in_machines();
std::vector<MachineType> read_machines(const TextFile& file);

// Throws std::invalid_argument with the nearest names.
MachineType find_machine(const std::vector<MachineType>& machines, std::string_view flag,
                         std::string_view name);

// The most bandwidth for the money. Of equals the fastest, since every worker connects to every reducer.
MachineType best_reducer(const std::vector<MachineType>& machines);

}  // namespace allsum::cli
