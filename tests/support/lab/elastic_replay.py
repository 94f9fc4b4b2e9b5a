"""Repeats in one process the training that workers of client/examples/elastic.py have logged.

usage: elastic_replay.py LOG...      with torch and allsum. No two of the workers may have combined on a host.
"""

import functools
import operator
import re
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

EXAMPLE = Path(__file__).resolve().parents[3] / "client/examples/elastic.py"


class Line(NamedTuple):
    """What a worker prints after its first step in a generation, and now and then."""

    generation: int
    step: int
    rank: int
    world_size: int
    loss: float
    weights: str


def read_log(text: str) -> list[Line]:
    pattern = r"step (\d+): generation (\d+), rank (\d+) of (\d+), loss (\S+), weights (\w+)\n"
    return [
        Line(int(generation), int(step), int(rank), int(size), float(loss), weights)
        for step, generation, rank, size, loss, weights in re.findall(pattern, text)
    ]


def replay(lines: list[Line]) -> list[tuple[Line, str]]:
    """Gives each line with the replay's weights at its step.

    A rank may finish a step and die before any other has it. The next generation then repeats that step, and
    the dead rank's line is left out.
    """
    trainer = runpy.run_path(str(EXAMPLE))["Trainer"]()
    pending = sorted(lines, key=lambda line: -line.step)
    newest, compared = pending[-1], []
    while pending:
        due = []
        while pending and pending[-1].step == trainer.step + 1:
            due.append(pending.pop())
        newest = max([newest, *due])
        gradients = (trainer.gradient(rank, newest.world_size) for rank in range(newest.world_size))
        trainer.update(functools.reduce(operator.add, gradients))
        compared += [(line, trainer.digest()) for line in due if line.generation == newest.generation]
    return compared


def main() -> None:
    for line, weights in replay([line for log in sys.argv[1:] for line in read_log(Path(log).read_text())]):
        if line.weights != weights:
            sys.exit(f"the replay has the weights {weights} at {line}")
        print(line.step, weights)


if __name__ == "__main__":
    main()
