#include "client/cli/input/csv.hpp"

#include <iconv.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <stdexcept>

#include "client/cli/input/quantity.hpp"
#include "common/base/text.hpp"
#include "common/config/values.hpp"
#include "common/net/socket.hpp"

namespace allsum::cli {
namespace {

using Text = std::string_view;

constexpr size_t kMaxFileBytes = size_t{16} << 20;

std::string from_utf16(const std::string& name, std::string bytes) {
  std::string text(bytes.size() * 2, '\0');
  char *in = bytes.data(), *out = text.data();
  size_t in_left = bytes.size(), out_left = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  if (in_left != 0) throw std::invalid_argument(name + " cannot be read as UTF-16; save it as UTF-8");
  return text.substr(0, text.size() - out_left);
}

struct CsvRecord {
  int line = 0;
  std::vector<std::string> fields;
  bool closed = true;  // false if the file ended inside quotes
};

// RFC 4180, except that space around a field is dropped and a line that starts with # is one field.
std::vector<CsvRecord> split_records(Text text, char separator) {
  std::vector<CsvRecord> records;
  int line = 1;
  for (size_t at = 0; at < text.size(); ++at, ++line) {
    CsvRecord record{line, {""}};
    const bool comment = text[at] == '#';
    for (; at < text.size() && (text[at] != '\n' || !record.closed); ++at) {
      const char c = text[at];
      std::string& field = record.fields.back();
      if (c == '\n') ++line;
      if (!record.closed && text.substr(at, 2) == "\"\"") {
        field += text[++at];
      } else if (c == '"' && !comment && (!record.closed || config::trim(field).empty())) {
        record.closed = !record.closed;
      } else if (c == separator && record.closed && !comment) {
        record.fields.emplace_back();
      } else {
        field += c;
      }
    }
    for (std::string& field : record.fields) field = std::string(config::trim(field));
    while (record.closed && !record.fields.empty() && record.fields.back().empty()) record.fields.pop_back();
    if (!record.fields.empty()) records.push_back(record);
  }
  return records;
}

// The unit that a heading gives ("Size (MB)", "gap_ms", or none), if it is this column's.
std::optional<std::string> unit_in(Text heading, const CsvColumn& column) {
  std::string words = config::lower_case(heading);
  std::ranges::replace(words, ' ', '_');
  for (const Text name : column.names) {
    if (words == name) return "";
    if (!column.numeric || !words.starts_with(name)) continue;
    const Text rest = config::trim(heading.substr(name.size()));
    if ((rest.starts_with('(') && rest.ends_with(')')) || (rest.starts_with('[') && rest.ends_with(']'))) {
      return std::string(rest.substr(1, rest.size() - 2));
    }
    for (const Text unit :
         {"bytes", "kb", "kib", "mb", "mib", "gb", "gib", "us", "ms", "s", "gbps", "mbps", "usd"}) {
      if (words == cat(name, "_", unit)) return std::string(unit);
    }
  }
  return std::nullopt;
}

struct Heading {
  size_t field;
  std::string unit;
};
using Headings = std::vector<std::optional<Heading>>;

std::string place_of(const TextFile& file, const CsvRecord& record) {
  return cat(file.name, ", line ", record.line);
}

std::optional<Headings> as_headings(const TextFile& file, const CsvRecord& record,
                                    const std::vector<CsvColumn>& columns) {
  Headings headings;
  std::string twice;
  for (const CsvColumn& column : columns) {
    std::optional<Heading>& heading = headings.emplace_back();
    for (size_t field = 0; field < record.fields.size(); ++field) {
      const auto unit = unit_in(record.fields[field], column);
      if (unit && heading) twice = column.names[0];
      if (unit) heading = Heading{field, *unit};
    }
    if (column.required && !heading) return std::nullopt;
  }
  if (!twice.empty())
    throw std::invalid_argument(cat(place_of(file, record), ": two columns give the ", twice));
  return headings;
}

// For a line that names some of the required columns only.
std::optional<std::string> lacking_heading(const TextFile& file, const CsvRecord& record,
                                           const std::vector<CsvColumn>& columns) {
  std::optional<std::string> message;
  bool has_one = false;
  for (const CsvColumn& column : columns) {
    if (!column.required) continue;
    const bool present =
        std::ranges::any_of(record.fields, [&](Text field) { return unit_in(field, column).has_value(); });
    has_one = has_one || present;
    if (!present) message = cat(place_of(file, record), ": no column has the heading ", column.names[0]);
  }
  return has_one ? message : std::nullopt;
}

// One number that is beyond doubt settles the others.
Marks marks_in(const std::vector<CsvRow>& rows, const std::vector<CsvColumn>& columns, char separator) {
  bool point = false, comma = false;
  for (const CsvRow& row : rows) {
    for (size_t i = 0; i < columns.size(); ++i) {
      const auto mark = columns[i].numeric ? decimal_mark_of(row[i].text) : std::nullopt;
      point = point || mark == '.';
      comma = comma || mark == ',';
    }
  }
  if (point != comma) return point ? Marks::kDecimalPoint : Marks::kDecimalComma;
  return comma || separator != ',' ? Marks::kUnknown : Marks::kTyped;
}

std::vector<CsvRow> read_rows(const TextFile& file, std::span<const CsvRecord> records,
                              const Headings& headings, const std::vector<CsvColumn>& columns,
                              char separator) {
  std::vector<CsvRow> rows;
  for (const CsvRecord& record : records.subspan(1)) {
    const std::string place = place_of(file, record), first = config::lower_case(record.fields[0]);
    if (!record.closed) throw std::invalid_argument(place + ": a quote is never closed");
    if (first.starts_with('#') || first.starts_with("```") || first == "total") continue;
    if (record.fields.size() > records[0].fields.size()) {
      throw std::invalid_argument(cat(place, ": ", record.fields.size(), " cells under ",
                                      records[0].fields.size(),
                                      " headings; a cell that holds the separator needs quotes"));
    }
    CsvRow& row = rows.emplace_back();
    for (size_t i = 0; i < columns.size(); ++i) {
      const bool present = headings[i] && headings[i]->field < record.fields.size();
      row.push_back(
          {cat(place, ": ", columns[i].names[0]), present ? record.fields[headings[i]->field] : ""});
    }
  }
  if (rows.empty()) throw std::invalid_argument(place_of(file, records[0]) + ": no rows below the headings");

  const Marks marks = marks_in(rows, columns, separator);
  for (CsvRow& row : rows) {
    for (size_t i = 0; i < columns.size(); ++i) {
      CsvCell& cell = row[i];
      if (!columns[i].numeric || cell.text.empty()) continue;
      const bool bare = cell.text.back() >= '0' && cell.text.back() <= '9';
      cell.text = with_plain_number(cell.place, cell.text, marks) + (bare ? headings[i]->unit : "");
    }
  }
  return rows;
}

}  // namespace

TextFile read_text_file(Text flag, const std::string& path) {
  TextFile file{quote(path)};
  std::string bytes(kMaxFileBytes + 1, '\0');
  const std::unique_ptr<FILE, int (*)(FILE*)> stream(std::fopen(path.c_str(), "rb"), std::fclose);
  if (stream) bytes.resize(std::fread(bytes.data(), 1, bytes.size(), stream.get()));
  if (!stream || std::ferror(stream.get()) != 0) {
    throw std::invalid_argument(cat(flag, ": cannot read ", file.name, ": ", net::error_text(errno)));
  }
  if (bytes.size() > kMaxFileBytes)
    throw std::invalid_argument(cat(flag, ": ", file.name, " is over 16 MiB"));
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) bytes = from_utf16(file.name, bytes);
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.erase(0, 3);
  if (bytes.find('\0') != Text::npos) {
    throw std::invalid_argument(cat(flag, ": ", file.name, " is not UTF-8 text; save a workbook as CSV"));
  }
  if (config::trim(bytes).empty()) throw std::invalid_argument(cat(flag, ": ", file.name, " is empty"));
  for (size_t at = 0; at < bytes.size(); ++at) {
    if (bytes[at] != '\r' || bytes[at + 1] != '\n') file.text += bytes[at] == '\r' ? '\n' : bytes[at];
  }
  return file;
}

std::optional<std::vector<CsvRow>> read_csv(const TextFile& file, const std::vector<CsvColumn>& columns) {
  std::optional<std::string> lack;
  for (const char separator : {',', ';', '\t'}) {
    const std::vector<CsvRecord> records = split_records(file.text, separator);
    for (size_t first = 0; first < records.size(); ++first) {
      if (const auto headings = as_headings(file, records[first], columns)) {
        return read_rows(file, std::span(records).subspan(first), *headings, columns, separator);
      }
      if (!lack) lack = lacking_heading(file, records[first], columns);
    }
  }
  if (lack) throw std::invalid_argument(*lack);
  return std::nullopt;
}

}  // namespace allsum::cli
