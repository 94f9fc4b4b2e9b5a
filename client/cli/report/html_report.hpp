// One HTML page with charts, which needs no other file and runs no script. All text given here stays text.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace allsum::cli {

// The first row holds the headings.
using Table = std::vector<std::vector<std::string>>;

// For a terminal: the first column to the left and the others to the right, each line after `prefix`.
std::string aligned(const Table& table, std::string_view prefix);

struct Point {
  double x;
  double y;
};

struct Series {
  enum class Look { kLine, kDots, kLineAndDots, kDashes, kLimit };
  std::string name;
  std::vector<Point> points;
  int colour = 0;
  Look look = Look::kLine;
};

struct Axis {
  enum class Scale { kFromZero, kCount, kPowersOfTen, kPowersOfTwo };
  std::string title;
  Scale scale;
  std::function<std::string(double)> show;
};

Axis size_axis();
Axis time_axis(std::string title);
Axis rate_axis(std::string title);

struct Chart {
  struct Annotation {
    Point at;
    std::string label;
  };
  std::string title;
  Axis x;
  Axis y;
  std::vector<Series> series;
  std::optional<Annotation> mark;
};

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
