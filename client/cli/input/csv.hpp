// Tables in text files, however a spreadsheet or an editor saved them. Every failure is a
// std::invalid_argument that names the file, and the line if there is one.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace allsum::cli {

struct TextFile {
  std::string name;  // for messages
  std::string text;  // UTF-8, with \n for every line end
};

TextFile read_text_file(std::string_view flag, const std::string& path);

struct CsvColumn {
  std::vector<std::string_view> names;  // in lower case; messages use the first
  bool required = false;
  bool numeric = false;
};

struct CsvCell {
  std::string place;  // file, line and column, as a parser's `name`
  std::string text;   // a number is plain, and has the heading's unit if it had none of its own
};

// One cell for each of the columns asked for.
using CsvRow = std::vector<CsvCell>;

// The rows below the first line that names all required columns, or nothing if no line does. Other columns,
// empty rows, rows that start with # and a row of totals are left out.
std::optional<std::vector<CsvRow>> read_csv(const TextFile& file, const std::vector<CsvColumn>& columns);

}  // namespace allsum::cli
