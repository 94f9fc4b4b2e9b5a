#include "client/cli/input/csv.hpp"

#include <csv.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <span>

#include "client/cli/command.hpp"
#include "client/cli/input/names.hpp"
#include "client/cli/input/quantity.hpp"

namespace allsum::cli {
namespace {

using Text = std::string_view;

constexpr Text kTotalWords =
    "total totals subtotal sum summe zwischensumme gesamt gesamtsumme insgesamt somme totale totaal "
    "suma summa soma Итого итого Всего 合计 合計 总计 합계 Σ";
constexpr double kRounding = 0.01;  // how far a total may be off, since sheets save what they show
constexpr Text kFormulaErrors = "#REF! #N/A #VALUE! #DIV/0! #NAME? #NUM! #NULL!";

struct CsvRecord {
  std::string place;  // file and line
  std::vector<std::string> fields;
  bool is_complete = false;  // false if a quote was never closed
  size_t lines = 0;
};

// Splits the record that starts `lines` with libcsv. Returns nothing if its first line breaks RFC 4180.
std::optional<CsvRecord> parse_record(std::span<const Text> lines, char separator, char quote_mark) {
  const auto on_field = [](void* data, size_t size, void* record) {
    static_cast<CsvRecord*>(record)->fields.emplace_back(config::trim({static_cast<char*>(data), size}));
  };
  const auto on_end = [](int, void* record) { static_cast<CsvRecord*>(record)->is_complete = true; };
  csv_parser parser{};
  csv_init(&parser, CSV_STRICT | CSV_REPALL_NL);
  csv_set_delim(&parser, separator);
  csv_set_quote(&parser, quote_mark);
  CsvRecord record;
  while (!record.is_complete && record.lines < lines.size() && csv_error(&parser) == CSV_SUCCESS) {
    const std::string line = cat(lines[record.lines++], "\n");
    csv_parse(&parser, line.data(), line.size(), on_field, on_end, &record);
  }
  const bool is_malformed = record.lines == 1 && csv_error(&parser) != CSV_SUCCESS;
  csv_free(&parser);
  return is_malformed ? std::nullopt : std::optional(record);
}

// Leaves out empty records, and the empty fields at a record's end.
std::vector<CsvRecord> split_records(const TextFile& file, char separator) {
  const std::vector<Text> lines = split_at('\n', file.text);
  std::vector<CsvRecord> records;
  for (size_t at = 0; at < lines.size();) {
    // A quote in a comment must not take in the lines below, and a stray one, as in 5" disk, is only text.
    const bool is_comment = lines[at].starts_with('#');
    const auto rest = std::span(lines).subspan(at, is_comment ? 1 : lines.size() - at);
    std::optional<CsvRecord> record = parse_record(rest, separator, '"');
    if (!record || (is_comment && !record->is_complete)) record = parse_record(rest, separator, '\0');
    record->place = cat(file.name, ", line ", at + 1);
    at += record->lines;
    while (!record->fields.empty() && record->fields.back().empty()) record->fields.pop_back();
    if (!record->fields.empty() || !record->is_complete) records.push_back(*record);
  }
  return records;
}

bool has_digit(Text text) { return text.find_first_of(kDigits) != Text::npos; }

// If `heading` names the column, returns its unit: "MB" for "Size (MB)", "ms" for "gap_ms", "" for "gap".
std::optional<std::string> unit_in(Text heading, const CsvColumn& column) {
  std::string words = config::lower_case(heading);
  std::ranges::replace(words, ' ', '_');
  for (const Text name : column.names) {
    if (words == name) return "";
    if (!column.numeric || !words.starts_with(name)) continue;
    const Text rest = config::trim(heading.substr(name.size()));
    // The first bracket must close at the end: "size (MB);gap (ms)" is two headings, split at the wrong mark.
    if (rest.find_first_of("([") == 0 && rest.find_first_of(")]") == rest.size() - 1) {
      // The year in "Price (2026)" keeps its brackets, or it would run on from a cell's number.
      return std::string(has_digit(rest) ? rest : rest.substr(1, rest.size() - 2));
    }
    // Not every unit can be a suffix: gap_min is a minimum.
    for (const Text unit : split_at(' ', "bytes kb kib mb mib gb gib us ms s gbps mbps usd")) {
      if (words == cat(name, "_", unit)) return std::string(unit);
    }
  }
  return std::nullopt;
}

// The words in `record` that can label a total, each after the index of its field.
std::set<std::pair<size_t, std::string>> total_words_in(const CsvRecord& record) {
  std::set<std::pair<size_t, std::string>> words;
  for (size_t i = 0; i < record.fields.size(); ++i) {
    const std::string label = config::lower_case(split_at(':', record.fields[i])[0]);
    for (const Text word : split_at(' ', label)) {
      if (config::has_word(kTotalWords, word)) words.emplace(i, word);
    }
  }
  return words;
}

std::vector<size_t> fields_naming(const CsvColumn& column, const CsvRecord& headings) {
  std::vector<size_t> found;
  for (size_t i = 0; i < headings.fields.size(); ++i) {
    if (unit_in(headings.fields[i], column)) found.push_back(i);
  }
  return found;
}

// The rows below one record of headings.
class TableReader {
 public:
  TableReader(const CsvRecord& headings, const std::vector<CsvColumn>& columns)
      : headings_(headings), columns_(columns) {
    for (const CsvColumn& column : columns) {
      const std::vector<size_t> found = fields_naming(column, headings);
      require(found.size() <= 1, headings.place, ": two columns give the ", column.names[0]);
      if (found.empty() && column.numeric) warn_of_near_heading(column.names[0]);
      if (column.summed_as) summed_ = fields_.size();
      fields_.push_back(found.empty() ? SIZE_MAX : found[0]);
    }
  }

  std::vector<CsvRow> read(std::span<const CsvRecord> below, char separator) {
    std::vector<CsvRecord> records;
    for (const CsvRecord& record : below) {
      require(record.is_complete, record.place, ": a quote is never closed");
      if (is_comment(record)) continue;
      require(record.fields.size() <= headings_.fields.size(), record.place, ": ", record.fields.size(),
              " cells under ", headings_.fields.size(),
              " headings; a cell that holds the separator needs quotes");
      records.push_back(record);
    }
    find_decimal_mark(records, separator);
    std::vector<CsvRow> rows = without_totals(records);
    require(!rows.empty(), headings_.place, ": no rows below the headings");
    return rows;
  }

 private:
  Text field(const CsvRecord& record, size_t column) const {
    return fields_[column] < record.fields.size() ? Text(record.fields[fields_[column]]) : Text();
  }

  CsvCell cell(const CsvRecord& record, size_t column) const {
    CsvCell cell{cat(record.place, ": ", columns_[column].names[0]), std::string(field(record, column)),
                 std::string(field(headings_, column))};
    if (!columns_[column].numeric || cell.text.empty()) return cell;
    const std::string unit = ends_in_digit(cell.text) ? *unit_in(cell.heading, columns_[column]) : "";
    cell.text = with_plain_number(cell.place, cell.text, marks_) + unit;
    return cell;
  }

  // A # also starts a label, such as the layer #1, but only in a column that is not read.
  bool is_comment(const CsvRecord& record) const {
    const std::string& first = record.fields[0];
    if (!first.starts_with('#') || config::has_word(kFormulaErrors, first)) return first.starts_with("```");
    if (std::ranges::count(fields_, size_t{0}) != 0 || record.fields.size() == 1) return true;
    const bool has_figure = has_digit(field(record, summed_));
    const bool is_only_number = first.find_first_not_of(kDigits, 1) == Text::npos;
    if (ends_in_digit(first.substr(0, 2)) && (has_figure || is_only_number)) return false;
    if (has_figure) say(record.place + " is left out as a comment; if it is a row, remove its #");
    return true;
  }

  // An optional column whose heading is not understood would otherwise be left out in silence.
  void warn_of_near_heading(Text name) const {
    for (const std::string& heading : headings_.fields) {
      if (!config::lower_case(heading).starts_with(name)) continue;
      say(cat(headings_.place, ": column ", quote(heading), " is not read; to use it, call it ", name));
    }
  }

  // Takes the file's decimal mark from any cell that shows it unambiguously.
  void find_decimal_mark(const std::vector<CsvRecord>& records, char separator) {
    bool point = false, comma = false;
    for (const CsvRecord& record : records) {
      for (size_t i = 0; i < columns_.size(); ++i) {
        point |= columns_[i].numeric && needs_decimal_mark('.', field(record, i));
        comma |= columns_[i].numeric && needs_decimal_mark(',', field(record, i));
      }
    }
    if (point != comma) marks_ = point ? Marks::kDecimalPoint : Marks::kDecimalComma;
    if (point == comma) marks_ = comma || separator != ',' ? Marks::kUnknown : Marks::kTyped;
  }

  // NaN if there is none. The caller's own parser complains about that, unless the row is a total.
  double summand(const CsvRecord& record) const {
    try {
      return config::read_quantity(cell(record, summed_).text, *columns_[summed_].summed_as);
    } catch (const std::invalid_argument&) {
      return NAN;
    }
  }

  // A row is a total if its label and its figure both say so. Where only one does, it is kept with a warning.
  std::vector<CsvRow> without_totals(const std::vector<CsvRecord>& records) const {
    std::map<std::pair<size_t, std::string>, size_t> uses;
    for (const CsvRecord& record : records) {
      for (const auto& word : total_words_in(record)) ++uses[word];
    }
    // A word that fills most of its column, such as the operator "sum", labels no total.
    const auto is_rare = [&](const auto& word) { return 2 * uses[word] <= records.size(); };
    const auto is_labelled = [&](const auto& record) {
      return std::ranges::any_of(total_words_in(record), is_rare);
    };
    double sum_of_all = 0, sum_of_section = 0, section_rows = 0;  // a section ends at a subtotal
    for (const CsvRecord& record : records) sum_of_all += is_labelled(record) ? 0 : summand(record);

    std::vector<CsvRow> rows;
    for (const CsvRecord& record : records) {
      const double value = summand(record);
      const auto equals = [value](double sum) { return std::abs(value - sum) <= kRounding * sum; };
      if (is_labelled(record) &&
          (std::isnan(value) || equals(sum_of_all) || (section_rows > 1 && equals(sum_of_section)))) {
        say(record.place + " is left out as a total; if it is a row, give it another name");
        sum_of_section = section_rows = 0;
        continue;
      }
      if (is_labelled(record) ||
          (&record == &records.back() && rows.size() > 1 && equals(sum_of_all - value))) {
        say(record.place + " is kept as a row; if it is a total, delete it");
      }
      if (is_labelled(record)) sum_of_all += value;
      sum_of_section += value;
      ++section_rows;
      CsvRow& row = rows.emplace_back();
      for (size_t i = 0; i < columns_.size(); ++i) row.push_back(cell(record, i));
    }
    return rows;
  }

  const CsvRecord& headings_;
  const std::vector<CsvColumn>& columns_;
  std::vector<size_t> fields_;  // for each column, the index of its field, or SIZE_MAX
  size_t summed_ = 0;
  Marks marks_ = Marks::kUnknown;
};

}  // namespace

std::optional<std::vector<CsvRow>> read_csv(const TextFile& file, const std::vector<CsvColumn>& columns) {
  std::string problem;
  // The separator is the one that splits some line into the required headings.
  for (const char separator : {',', ';', '\t'}) {
    const std::vector<CsvRecord> records = split_records(file, separator);
    for (size_t i = 0; i < records.size(); ++i) {
      const CsvRecord& record = records[i];
      // A lone # is the heading of a column of row numbers.
      if (!record.is_complete || (record.fields[0].starts_with('#') && record.fields[0] != "#")) continue;
      std::vector<Text> missing;
      for (const CsvColumn& column : columns) {
        if (column.required && fields_naming(column, record).empty()) missing.push_back(column.names[0]);
      }
      if (missing.empty())
        return TableReader(record, columns).read(std::span(records).subspan(i + 1), separator);
      if (problem.empty() && std::ssize(missing) < std::ranges::count_if(columns, &CsvColumn::required)) {
        problem = cat(record.place, ": no column has the heading ", missing.back());
      }
    }
  }
  require(problem.empty(), problem);
  return std::nullopt;
}

}  // namespace allsum::cli
