// Reads tables as spreadsheets and editors save them. Every failure is a std::invalid_argument that names the
// file, and the line if there is one.
//
// - Cells are split by commas, semicolons or tabs. Titles, empty rows and other columns are skipped.
// - A heading may give its column's unit, as in "rate (Mbit/s)" or "gap_ms".
// - A number such as 1.600 between semicolons is an error, unless another in the file shows the decimal mark.
// - A line that starts with # is a comment, but for a label such as #1 in a first column that is not read.
// - A row called Total, Sum or the like is left out if its figure is empty or is the sum of the others.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/cli/input/text_file.hpp"
#include "common/config/values.hpp"

namespace allsum::cli {

struct CsvColumn {
  std::vector<std::string_view> names;  // in lower case; messages use the first
  bool required = false;
  bool numeric = false;
  // Set on one required column, whose values tell a row of totals from an ordinary row.
  std::optional<config::Dimension> summed_as;
};

struct CsvCell {
  std::string place;  // file, line and column, as a parser's `name`
  std::string text;  // a number has no thousands separators, and has the heading's unit unless it had its own
  std::string heading;
};

using CsvRow = std::vector<CsvCell>;  // one cell for each column that was asked for

// The rows below the first line that names all required columns, or nothing if no line does. Leaves out empty
// rows, comments and totals, and says so on standard error wherever that could be a mistake.
std::optional<std::vector<CsvRow>> read_csv(const TextFile& file, const std::vector<CsvColumn>& columns);

}  // namespace allsum::cli
