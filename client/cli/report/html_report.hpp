#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "client/cli/report/chart.hpp"
#include "client/cli/report/display.hpp"

namespace allsum::cli {

// One HTML page that needs no other file and runs no script. It escapes all text that it is given.
class HtmlReport {
 public:
  explicit HtmlReport(std::string_view title);

  void verdict(std::string_view text);
  void heading(std::string_view text);
  void paragraph(std::string_view text);
  void table(const Table& rows);
  void charts(const std::vector<Chart>& charts);  // side by side where there is room

  std::string html() const { return html_ + "</main>\n</body>\n</html>\n"; }

 private:
  std::string html_;
};

}  // namespace allsum::cli
