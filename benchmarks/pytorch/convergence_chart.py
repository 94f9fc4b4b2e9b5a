"""Draws the losses that `convergence.py --charts FOLDER` left there.

usage: scripts/python-env tools python benchmarks/pytorch/convergence_chart.py FOLDER
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

MEAN_OF_STEPS = 10
# The curves lie on each other, so each is thinner than the one beneath.
STYLES = (
    {"linewidth": 5, "alpha": 0.4},
    {"linewidth": 2},
    {"linewidth": 1, "linestyle": "--", "color": "black"},
)


def draw(source: Path) -> None:
    runs = json.loads(source.read_text())
    figure = Figure(figsize=(6.6, 3), layout="constrained")
    training, held_out = figure.subplots(1, 2, sharey=True)
    for (name, run), style in zip(runs.items(), STYLES, strict=True):
        ends = range(MEAN_OF_STEPS, len(run["training"]) + 1, MEAN_OF_STEPS)
        means = [statistics.mean(run["training"][end - MEAN_OF_STEPS : end]) for end in ends]
        training.plot(ends, means, **style)
        held_out.plot(list(map(int, run["held_out"])), list(run["held_out"].values()), label=name, **style)
    titles = f"Training loss, mean of {MEAN_OF_STEPS} steps", "Held-out loss"
    for axes, title in zip((training, held_out), titles, strict=True):
        axes.set(title=title, xlabel="Step")
        axes.grid(axis="y", alpha=0.3)
    held_out.legend()
    figure.savefig(source.with_suffix(".png"), metadata={"Software": None})


if __name__ == "__main__":
    draw(Path(sys.argv[1]) / "convergence.json")
