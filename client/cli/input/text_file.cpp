#include "client/cli/input/text_file.hpp"

#include <rapidjson/encodedstream.h>
#include <rapidjson/stringbuffer.h>

#include <fstream>
#include <optional>

#include "client/cli/command.hpp"
#include "common/net/socket.hpp"

namespace allsum::cli {
namespace {

constexpr size_t kMaxFileBytes = size_t{16} << 20;

// RapidJSON's stream recognises UTF-8, UTF-16 and their byte order marks. UTF-8 is copied unchecked, so that
// a stray Windows-1252 letter in a note does no harm. Returns nothing for a binary file.
std::optional<std::string> decode(const std::string& bytes) {
  using Utf8 = rapidjson::UTF8<>;
  rapidjson::MemoryStream memory(&bytes[0], bytes.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> in(memory);
  rapidjson::StringBuffer out;
  while (in.Peek() != 0) {
    if (in.GetType() == rapidjson::kUTF8) {
      out.Put(static_cast<char>(in.Take()));
    } else if (!rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, Utf8>::Transcode(in, out)) {
      return std::nullopt;
    }
  }
  return in.Tell() == bytes.size() ? std::optional(out.GetString()) : std::nullopt;
}

}  // namespace

TextFile read_text_file(std::string_view flag, const std::string& path) {
  TextFile file{quote(path)};
  std::string bytes(kMaxFileBytes + 1, '\0');
  std::ifstream stream(path, std::ios::binary);
  bytes.resize(stream.read(bytes.data(), std::ssize(bytes)).gcount());
  require(stream.is_open() && !stream.bad(), flag, ": cannot read ", file.name, ": ", net::error_text(errno));
  require(bytes.size() <= kMaxFileBytes, flag, ": ", file.name, " is over 16 MiB");
  const std::optional<std::string> text = decode(bytes);
  require(text.has_value(), flag, ": ", file.name, " is not UTF-8 or UTF-16 text; save a workbook as CSV");
  require(!config::trim(*text).empty(), flag, ": ", file.name, " is empty");
  for (size_t at = 0; at < text->size(); ++at) {
    if (text->compare(at, 2, "\r\n") != 0) file.text += (*text)[at] == '\r' ? '\n' : (*text)[at];
  }
  return file;
}

}  // namespace allsum::cli
