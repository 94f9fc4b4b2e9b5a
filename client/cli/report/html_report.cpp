#include "client/cli/report/html_report.hpp"

#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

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

std::string element(std::string_view tag, std::string_view text, std::string_view attributes = "") {
  return cat("<", tag, attributes, ">", escape_html(text), "</", tag, ">\n");
}

}  // namespace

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
  for (const Chart& chart : charts) html_ += to_figure(chart);
  html_ += "</div>\n";
}

}  // namespace allsum::cli
