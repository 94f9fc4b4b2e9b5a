#include "common/config/settings.hpp"

#include <fstream>
#include <map>

#include "tests/support/catch.hpp"
#include "tests/support/process.hpp"

using namespace allsum::config;
using namespace std::chrono_literals;

namespace {

// The code that starts the second cell of each row of docs/settings.md, by the row's variable.
std::multimap<std::string, std::optional<std::string>> documented_defaults() {
  std::multimap<std::string, std::optional<std::string>> defaults;
  std::ifstream page(SETTINGS_PAGE);
  for (std::string row; std::getline(page, row);) {
    if (!row.starts_with("| `ALLSUM_")) continue;
    const auto code_at = [&row](size_t start) { return row.substr(start, row.find('`', start) - start); };
    const size_t cell = row.find('|', 1);
    defaults.emplace(code_at(3),
                     row.substr(cell, 3) == "| `" ? std::optional(code_at(cell + 3)) : std::nullopt);
  }
  return defaults;
}

}  // namespace

TEST_CASE("settings.md lists exactly the declared variables, with their defaults") {
  auto documented = documented_defaults();
  for (const Setting* setting : kSettings.all()) {
    CAPTURE(setting->name);
    REQUIRE(documented.count(setting->name) == 1);
    const auto text = documented.extract(setting->name).mapped();
    REQUIRE(text.has_value() == setting->raw_default.has_value());
    if (text) CHECK(setting->parse("the documented default", *text) == *setting->raw_default);
  }
  for (const auto& [name, text] : documented) FAIL_CHECK(name << " is documented but not declared");
}

TEST_CASE("a setting takes both of its limits and nothing beyond them") {
  const auto silence = [](const char* text) {
    const allsum::test::ScopedEnvironment scope(allsum::test::Environment{{"ALLSUM_SILENCE", text}});
    return kSettings.silence.read();
  };
  CHECK(silence(" ") == 5s);
  CHECK(silence("200ms") == 200ms);
  CHECK(silence("24h") == 24h);
  CHECK_THROWS_WITH(silence("199ms"), Has("ALLSUM_SILENCE is \"199ms\"; expected from 0.2 s to 86400 s"));
  CHECK_THROWS_WITH(silence("86401"), Has("ALLSUM_SILENCE"));
  CHECK(kSettings.chunk.parse("C", "1M") == 1 << 20);
  CHECK_THROWS_WITH(kSettings.chunk.parse("C", "1025K"), Has("to 1 MiB"));
}
