#!/usr/bin/env python3
"""Sets the last line of `allsum run` beside the truth, in shapes whose bottleneck is known. Needs root.

Four hosts all-reduce 16 MiB. The true gain is the time that an ideal ring needs on the workers'
links, over the measured time of a call. Run it on an idle machine.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support.lab.building import make_parser, prepare, run_main
from support.lab.cluster import Cluster
from support.paths import build
from support.processes import Command, finish

HOSTS, SIZE, MBIT = 4, 16 << 20, 200
PAYLOAD_SHARE = 0.99
TOLERANCE = 0.10


@dataclass
class Shape:
    name: str
    reducers: list[int]  # each one's link in Mbit/s
    pace: str
    ranks: int = 1  # on each host
    mbit: int = MBIT
    calls: int = 24


SHAPES = [
    Shape("full pool", [200] * 4, "the workers' links"),
    Shape("full pool, 4 ranks a host", [200] * 4, "the workers' links", ranks=4),
    Shape("half a pool", [200] * 2, "the pool"),
    Shape("slow pool", [100] * 4, "the pool"),
    Shape("one slow reducer", [200, 200, 200, 30], "reducer 198.18.0.8"),
    Shape("unlimited links", [0] * 4, "CPU", mbit=0, calls=200),
]


def measure(shape: Shape) -> tuple[str, float]:
    """Gives the first host's line, and the seconds of a call."""
    with Cluster(HOSTS + len(shape.reducers), shape.mbit) as lab:
        for host, mbit in enumerate(shape.reducers, HOSTS):
            lab.set_rate(host, mbit)
        env = lab.start_pool(range(HOSTS, lab.hosts)).env | {"ALLSUM_JOB": "gain"}
        env |= {"WORLD_SIZE": str(HOSTS * shape.ranks), "LOCAL_WORLD_SIZE": str(shape.ranks)}
        command: Command = [
            build.program("allsum"),
            "run",
            "--",
            build.program("contender_allsum"),
            f"{SIZE}x{shape.calls}",
        ]
        ranks = [
            lab.start(
                rank // shape.ranks, command, env | {"RANK": str(rank), "LOCAL_RANK": str(rank % shape.ranks)}
            )
            for rank in range(HOSTS * shape.ranks)
        ]
        seconds = float(finish(ranks, 300)[0].split()[1])
        return ranks[0].err().splitlines()[-1], seconds


def main() -> int:
    prepare(make_parser(__doc__).parse_args(), ["allsum-cli", "contender_allsum"])
    misses = 0
    for shape in SHAPES:
        line, seconds = measure(shape)
        rate = SIZE * 8e-6 / seconds
        true_gain = rate * 2 * (HOSTS - 1) / HOSTS / (PAYLOAD_SHARE * shape.mbit) if shape.mbit else 0
        is_right = shape.pace in line
        if said := re.search(r"about ([\d.]+) times", line):
            is_right &= abs(float(said[1]) - true_gain) <= TOLERANCE * true_gain
        misses += not is_right
        print(f"{shape.name}: {rate:.0f} Mbit/s, gain {true_gain:.2f}{'' if is_right else '  MISSED'}")
        print(" ", line, flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    run_main(main)
