#include "client/cli/report/chart.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "client/cli/report/display.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

using Look = Series::Look;
using Scale = Axis::Scale;

// The plot's edges in an image of 520 by 310.
constexpr double kLeft = 88, kRight = 490, kTop = 26, kBottom = 264;
constexpr int kColours = 6;

std::string label(Point at, std::string_view anchor, std::string_view text) {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}'>{}</text>\n", at.x, at.y, anchor,
                     escape_html(text));
}

std::string rule(Point from, Point to) {
  return fmt::format("<line class='grid' x1='{:.1f}' y1='{:.1f}' x2='{:.1f}' y2='{:.1f}'/>\n", from.x, from.y,
                     to.x, to.y);
}

std::string circle(Point at, double radius, std::string_view tip) {
  return fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='{}'><title>{}</title></circle>", at.x, at.y, radius,
                     escape_html(tip));
}

// An axis's tick marks: round values that span its data. `share` gives a value's place, from 0 to 1.
class Ticks {
 public:
  Ticks(const Chart& chart, Scale scale, double Point::* coordinate)
      : logarithmic_(scale == Scale::kPowersOfTen || scale == Scale::kPowersOfTwo) {
    double least = INFINITY, most = 0;
    for (const Series& series : chart.series) {
      for (const Point& point : series.points) {
        if (!can_show(point.*coordinate)) continue;
        least = std::min(least, point.*coordinate);
        most = std::max(most, point.*coordinate);
      }
    }
    if (most == 0) least = most = 1;
    if (logarithmic_) {
      const double base = scale == Scale::kPowersOfTen ? 10 : 2;
      const double first = std::floor(std::log2(least) / std::log2(base));
      const double span = std::max(1.0, std::ceil(std::log2(most) / std::log2(base)) - first);
      const double step = std::ceil(span / 6);
      for (int i = 0; i * step < span + step; ++i) values.push_back(std::pow(base, first + i * step));
    } else {
      double step = std::pow(10, std::floor(std::log10(most / 6)));
      step *= most <= 12 * step ? 2 : most <= 30 * step ? 5 : 10;
      if (scale == Scale::kCount) step = std::max(step, 1.0);
      for (int i = 0; i * step < most + step * 0.999; ++i) values.push_back(i * step);
    }
  }

  bool can_show(double value) const {
    return std::isfinite(value) && (logarithmic_ ? value > 0 : value >= 0);
  }
  double share(double value) const {
    return logarithmic_ ? std::log(value / values[0]) / std::log(values.back() / values[0])
                        : value / values.back();
  }

  std::vector<double> values;

 private:
  bool logarithmic_;
};

std::string draw(const Series& series, const std::vector<Point>& line, const std::string& dots) {
  std::string svg = cat("<g style='color:var(--",
                        series.look == Look::kLimit ? "soft" : cat("c", series.colour % kColours), ")'>");
  if (series.look != Look::kDots) {
    svg += series.look == Look::kLimit || series.look == Look::kDashes ? "<polyline class='dashed' points='"
                                                                       : "<polyline points='";
    for (const Point& point : line) svg += fmt::format("{:.1f},{:.1f} ", point.x, point.y);
    svg += "'/>";
  }
  return cat(svg, series.look == Look::kDots || series.look == Look::kLineAndDots ? dots : "", "</g>\n");
}

Axis size_axis() {
  return {"message size", Scale::kPowersOfTwo,
          [](double bytes) { return format_bytes(static_cast<uint64_t>(bytes)); }};
}

}  // namespace

Chart bandwidth_chart(std::string y_title) {
  const auto show = [](double gbps) { return gbps == 0 ? "0" : show_gbps(gbps); };
  return {"Bandwidth", size_axis(), {std::move(y_title), Scale::kFromZero, show}};
}

Chart latency_chart(std::string y_title) {
  return {"Latency", size_axis(), {std::move(y_title), Scale::kPowersOfTen, show_seconds}};
}

std::string to_figure(const Chart& chart) {
  const Ticks xs(chart, chart.x.scale, &Point::x), ys(chart, chart.y.scale, &Point::y);
  const auto x_of = [&](double x) { return kLeft + xs.share(x) * (kRight - kLeft); };
  const auto y_of = [&](double y) { return kBottom - ys.share(y) * (kBottom - kTop); };
  const auto tip = [&](Point point) { return cat(chart.x.show(point.x), ": ", chart.y.show(point.y)); };

  std::string svg =
      cat("<svg viewBox='0 0 520 310' role='img' aria-label='", escape_html(chart.title), "'>\n");
  for (const double y : ys.values) {
    svg +=
        rule({kLeft, y_of(y)}, {kRight, y_of(y)}) + label({kLeft - 8, y_of(y) + 4}, "end", chart.y.show(y));
  }
  for (const double x : xs.values) {
    svg += rule({x_of(x), kBottom}, {x_of(x), kBottom + 5}) +
           label({x_of(x), kBottom + 19}, "middle", chart.x.show(x));
  }
  svg += label({(kLeft + kRight) / 2, kBottom + 38}, "middle", chart.x.title) +
         label({0, 13}, "start", chart.y.title);

  std::string keys;
  for (const Series& series : chart.series) {
    std::vector<Point> line;
    std::string dots;
    for (const Point& point : series.points) {
      if (!xs.can_show(point.x) || !ys.can_show(point.y)) continue;
      line.push_back({x_of(point.x), y_of(point.y)});
      dots += circle(line.back(), 3.5, tip(point));
    }
    if (line.empty()) continue;
    svg += draw(series, line, dots);
    keys += cat("<span class='key'><svg viewBox='0 0 26 10'>",
                draw(series, {{0, 5}, {26, 5}}, circle({13, 5}, 3.5, "")), "</svg>", escape_html(series.name),
                "</span>\n");
  }
  if (chart.mark) {
    const Point at = {x_of(chart.mark->at.x), y_of(chart.mark->at.y)};
    const bool leftwards = at.x > (kLeft + kRight) / 2;
    svg +=
        cat("<g class='mark'>", rule(at, {at.x, kBottom}), circle(at, 6, tip(chart.mark->at)),
            label({at.x + (leftwards ? -8 : 8), kBottom - 8}, leftwards ? "end" : "start", chart.mark->label),
            "</g>\n");
  }
  return cat("<figure>\n<figcaption>", escape_html(chart.title), "</figcaption>\n", svg, "</svg>\n", keys,
             "</figure>\n");
}

std::string escape_html(std::string_view text) {
  std::string result;
  for (const char c : printable(text)) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    result += special ? cat("&#", static_cast<int>(c), ";") : std::string(1, c);
  }
  return result;
}

}  // namespace allsum::cli
