"""Draws the charts of docs/performance.md from the figures that `targets.py --charts FOLDER` left there.

usage: scripts/python-env tools python benchmarks/speed/charts.py FOLDER
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

LINK = {"allsum": "allsum", "gloo-ring": "Gloo's ring"}
SIZES = {"allsum": "allsum", "gloo": "Gloo's best", "mpi": "Open MPI's best"}


def draw(source: Path, title: str, labels: dict[str, str], x: dict[int, str], y: dict[float, str]) -> None:
    """`x` and `y` are the ticks. An axis is logarithmic unless it starts at zero."""
    if not source.exists():
        return
    figure = Figure(figsize=(6.6, 3), layout="constrained")
    axes = figure.subplots()
    for name, points in json.loads(source.read_text()).items():
        axes.plot([int(at) for at in points], list(points.values()), marker=".", label=labels[name])
    axes.set(title=title, xscale="log", yscale="log" if min(y) else "linear")
    axes.set_xticks(list(x), x.values())
    axes.set_yticks(list(y), y.values())
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(source.with_suffix(".png"), metadata={"Software": None})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    workers = {count: f"{count} workers" for count in (4, 8, 16)}
    draw(
        folder / "link.json",
        "Share of the link, 16 MiB",
        LINK,
        workers,
        {n: f"{n}%" for n in range(0, 101, 25)},
    )
    sizes = {4: "4 B", 1 << 10: "1 KiB", 1 << 16: "64 KiB", 1 << 20: "1 MiB", 1 << 26: "64 MiB"}
    times = {0.001: "1 ms", 0.01: "10 ms", 0.1: "0.1 s", 1: "1 s", 10: "10 s"}
    draw(folder / "sizes.json", "Time of an all-reduce, 8 workers", SIZES, sizes, times)
