// Line charts, drawn as SVG for an HtmlReport's style sheet.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace allsum::cli {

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

// Empty charts of bandwidth and of time against message size.
Chart bandwidth_chart(std::string y_title);
Chart latency_chart(std::string y_title);

std::string to_figure(const Chart& chart);  // an HTML <figure>
std::string escape_html(std::string_view text);

}  // namespace allsum::cli
