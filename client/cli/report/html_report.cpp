#include "client/cli/report/html_report.hpp"

#include <algorithm>
#include <cmath>

#include "client/cli/input/quantity.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

using Look = Series::Look;
using Scale = Axis::Scale;

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --back: #fff; --text: #1c2128; --soft: #57606a; --rule: #dde1e6; --box: #f3f5f7;
  --c0: #0b63c4; --c1: #b85400; --c2: #0a7d5a; --c3: #9a3fa8; --c4: #7a6a00; --c5: #c22f4a; }
@media (prefers-color-scheme: dark) {
  :root { --back: #14171c; --text: #e4e8ee; --soft: #a0a9b5; --rule: #333a44; --box: #1f242c;
    --c0: #62adff; --c1: #ffa552; --c2: #46cfa0; --c3: #db93e8; --c4: #d6c64f; --c5: #ff8397; }
}
body { margin: 0; background: var(--back); color: var(--text); font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1080px; margin: auto; padding: 12px 20px 40px; overflow-wrap: anywhere; }
h1 { font-size: 24px; } h2 { font-size: 18px; margin-top: 28px; } p { margin: 6px 0; }
.verdict { background: var(--box); border-left: 4px solid var(--c0); padding: 12px 16px; margin: 14px 0; font-size: 17px; }
.table { overflow-x: auto; margin: 14px 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { padding: 4px 12px; text-align: right; border-bottom: 1px solid var(--rule); }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 24px; }
figure { margin: 0; } figcaption { font-weight: 600; }
.key { display: inline-block; margin-right: 16px; font-size: 13px; }
.key svg { width: 26px; height: 10px; margin-right: 5px; }
svg { width: 100%; } text { fill: var(--soft); font-size: 12px; }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; } circle { fill: currentColor; }
.dashed { stroke-dasharray: 6 4; stroke-width: 1.5; } .grid { stroke: var(--rule); }
.mark line { stroke: var(--text); stroke-dasharray: 2 3; } .mark text { fill: var(--text); font-weight: 600; }
.mark circle { fill: none; stroke: var(--text); stroke-width: 2; }
</style>
)";

// The plot's edges in a picture of 520 by 310.
constexpr double kLeft = 88, kRight = 490, kTop = 26, kBottom = 264;
constexpr int kColours = 6;

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : printable(text)) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    result += special ? cat("&#", static_cast<int>(c), ";") : std::string(1, c);
  }
  return result;
}

std::string element(std::string_view tag, std::string_view text, std::string_view attributes = "") {
  return cat("<", tag, attributes, ">", escaped(text), "</", tag, ">\n");
}

std::string pixels(double value) {
  return cat(std::lround(value * 10) / 10, ".", std::lround(value * 10) % 10);
}
std::string attribute(std::string_view name, double value) {
  return cat(" ", name, "='", pixels(value), "'");
}

std::string label(Point at, std::string_view anchor, std::string_view text) {
  return element("text", text,
                 cat(attribute("x", at.x), attribute("y", at.y), " text-anchor='", anchor, "'"));
}

std::string rule(Point from, Point to) {
  return cat("<line class='grid'", attribute("x1", from.x), attribute("y1", from.y), attribute("x2", to.x),
             attribute("y2", to.y), "/>\n");
}

std::string circle(Point at, double radius, std::string_view tip) {
  return cat("<circle", attribute("cx", at.x), attribute("cy", at.y), attribute("r", radius), ">",
             element("title", tip), "</circle>");
}

// Round values that span an axis's data, and where a value lies between the first and the last of them.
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
    svg += series.look == Look::kDashes || series.look == Look::kLimit ? "<polyline class='dashed'"
                                                                       : "<polyline";
    svg += " points='";
    for (const Point& point : line) svg += cat(pixels(point.x), ",", pixels(point.y), " ");
    svg += "'/>";
  }
  return cat(svg, series.look == Look::kDots || series.look == Look::kLineAndDots ? dots : "", "</g>\n");
}

std::string draw(const Chart& chart) {
  const Ticks xs(chart, chart.x.scale, &Point::x), ys(chart, chart.y.scale, &Point::y);
  const auto x_of = [&](double x) { return kLeft + xs.share(x) * (kRight - kLeft); };
  const auto y_of = [&](double y) { return kBottom - ys.share(y) * (kBottom - kTop); };
  const auto tip = [&](Point point) { return cat(chart.x.show(point.x), ": ", chart.y.show(point.y)); };

  std::string svg = cat("<svg viewBox='0 0 520 310' role='img' aria-label='", escaped(chart.title), "'>\n");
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
                draw(series, {{0, 5}, {26, 5}}, circle({13, 5}, 3.5, "")), "</svg>", escaped(series.name),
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
  return cat("<figure>\n", element("figcaption", chart.title), svg, "</svg>\n", keys, "</figure>\n");
}

}  // namespace

std::string aligned(const Table& table, std::string_view prefix) {
  std::vector<size_t> widths(table.at(0).size());
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], printable(row[i]).size());
  }
  std::string text;
  for (const auto& row : table) {
    text += prefix;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = printable(row[i]), padding(widths[i] - cell.size(), ' ');
      text += i == 0 ? cell + padding : cat("  ", padding, cell);
    }
    text += '\n';
  }
  return text;
}

Axis size_axis() {
  return {"message size", Scale::kPowersOfTwo,
          [](double bytes) { return format_bytes(static_cast<uint64_t>(bytes)); }};
}
Axis time_axis(std::string title) { return {std::move(title), Scale::kPowersOfTen, show_seconds}; }
Axis rate_axis(std::string title) {
  return {std::move(title), Scale::kFromZero, [](double gbps) { return gbps == 0 ? "0" : show_gbps(gbps); }};
}

HtmlReport::HtmlReport(std::string_view title)
    : html_(cat(kHead, element("title", title), "</head>\n<body>\n<main>\n", element("h1", title))) {}

void HtmlReport::verdict(std::string_view text) { html_ += element("p", text, " class='verdict'"); }
void HtmlReport::heading(std::string_view text) { html_ += element("h2", text); }
void HtmlReport::paragraph(std::string_view text) { html_ += element("p", text); }

void HtmlReport::table(const Table& rows) {
  html_ += "<div class='table'><table>\n";
  for (const auto& row : rows) {
    html_ += "<tr>";
    for (const std::string& cell : row) html_ += element(&row == rows.data() ? "th" : "td", cell);
    html_ += "</tr>\n";
  }
  html_ += "</table></div>\n";
}

void HtmlReport::charts(const std::vector<Chart>& charts) {
  html_ += "<div class='charts'>\n";
  for (const Chart& chart : charts) html_ += draw(chart);
  html_ += "</div>\n";
}

}  // namespace allsum::cli
