"""The charts of docs/performance.md, as SVG. They have their own background, so they suit dark pages too."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from rows import Session

LEFT, RIGHT, TOP, BOTTOM = 60, 500, 40, 260
COLOURS = ["#0b62d6", "#c2570c", "#5f6b76"]

Series = Mapping[str, Mapping[float, float]]


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def scale(ticks: Mapping[float, str], start: int, end: int) -> Callable[[float], float]:
    """Logarithmic, unless it starts at zero."""
    bend: Callable[[float], float] = math.log if min(ticks) > 0 else float
    low, high = bend(min(ticks)), bend(max(ticks))
    return lambda value: start + (end - start) * (bend(value) - low) / (high - low)


def chart(title: str, series: Series, across: Mapping[float, str], up: Mapping[float, str]) -> str:
    x, y = scale(across, LEFT, RIGHT), scale(up, BOTTOM, TOP)
    parts = ['<rect width="660" height="290" fill="#fff"/>', text(LEFT, 22, title, "start")]
    parts += [text(x(value), BOTTOM + 18, label) for value, label in across.items()]
    for value, label in up.items():
        parts.append(f'<path d="M{LEFT} {y(value):.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 8, y(value) + 4, label, "end"))
    for place, (name, points) in enumerate(series.items()):
        line = " ".join(f"{x(at):.1f},{y(value):.1f}" for at, value in sorted(points.items()))
        parts.append(f'<polyline points="{line}" fill="none" stroke="{COLOURS[place]}" stroke-width="2.5"/>')
        parts.append(text(RIGHT + 14, TOP + 12 + 18 * place, name, "start", COLOURS[place]))
    opening = '<svg xmlns="http://www.w3.org/2000/svg" width="660" height="290" font-family="sans-serif"'
    return "\n".join([f'{opening} font-size="13">', *parts, "</svg>\n"])


def draw_charts(session: Session, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if session.links:
        shares: Series = {
            label: {workers: row[name] for workers, row in session.links.items()}
            for name, label in [("allsum", "allsum"), ("gloo-ring", "Gloo's ring")]
        }
        across: dict[float, str] = {workers: f"{workers} workers" for workers in session.links}
        up: dict[float, str] = {share: f"{share}%" for share in range(0, 101, 25)}
        (folder / "link.svg").write_text(chart("Share of the link, 16 MiB", shares, across, up))
    if session.sweep:
        best: dict[str, dict[float, float]] = {}
        for family, label in [("allsum", "allsum"), ("gloo", "Gloo's best"), ("mpi", "Open MPI's best")]:
            rows = [row for name, row in session.sweep.items() if name.startswith(family)]
            best[label] = {
                size: min(row.get(size, math.inf) for row in rows) for size in session.sweep["allsum"]
            }
        across = {4: "4 B", 1 << 10: "1 KiB", 1 << 16: "64 KiB", 1 << 20: "1 MiB", 1 << 26: "64 MiB"}
        up = {0.001: "1 ms", 0.01: "10 ms", 0.1: "0.1 s", 1: "1 s", 10: "10 s"}
        (folder / "sizes.svg").write_text(chart("Time of an all-reduce, 8 workers", best, across, up))
