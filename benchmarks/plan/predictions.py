#!/usr/bin/env python3
"""Sets what `allsum plan` predicts beside what the lab measures, for allsum and Gloo's ring. Needs root."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "allreduce"))
from contenders import Race

from support.lab.building import make_parser, prepare, run_main
from support.lab.cluster import Cluster
from support.paths import build
from support.processes import finish

TOLERANCE = 0.10
CALLS = 9  # enough for an uneven pool to find its shares


@dataclass
class Shape:
    name: str
    workers: list[int]  # each one's link in Mbit/s
    reducers: list[int]
    colocated: bool = False
    delay_us: int = 0
    size: int = 16 << 20
    wire: str = "exact"


SHAPES = [
    Shape("Full pool", [200] * 4, [200] * 4),
    Shape("Full pool", [100] * 8, [100] * 8),
    Shape("Two workers", [200] * 2, [200] * 2),
    Shape("Too small", [200] * 4, [200] * 2),
    Shape("Too small", [200] * 6, [200] * 5),
    Shape("Slower reducers", [200] * 3, [64] * 10),
    Shape("Slower and too few", [200] * 4, [100] * 6),
    Shape("Faster reducers", [100] * 6, [300] * 2),
    Shape("Unequal reducers", [200] * 4, [200, 200, 100, 100]),
    Shape("One slow worker", [200, 200, 200, 100], [200] * 4),
    Shape("Colocated", [200] * 4, [], colocated=True),
    Shape("Mixed", [200] * 4, [200] * 2, colocated=True),
    Shape("2 ms apart", [200] * 4, [200] * 4, delay_us=2000),
    Shape("Full pool, int8", [200] * 4, [200] * 4, wire="int8"),
    Shape("Quarter pool, int8", [200] * 4, [200], wire="int8"),
]


def predict(shape: Shape) -> tuple[float, float]:
    """Seconds for allsum and for the ring, from nominal rates alone."""
    command = [str(build.program("allsum")), "plan", "--json", "--bytes", str(shape.size)]
    command += ["--workers", str(len(shape.workers)), "--worker-gbps", f"{min(shape.workers)}M"]
    command += ["--wire", shape.wire]
    if shape.reducers:
        command += ["--reducer-gbps", "+".join(f"{mbit}M" for mbit in shape.reducers)]
        command += ["--reducers", str(len(shape.reducers))]
    if shape.delay_us:
        command += ["--latency", f"{shape.delay_us}us"]
    plan = json.loads(subprocess.check_output(command))
    kind = "dedicated" if not shape.colocated else "mixed" if shape.reducers else "colocated"
    return plan["pools"][kind]["allreduce_seconds"], plan["ring_seconds"]


def time_on_wire(race: Race, shape: Shape) -> float:
    """By `allsum bench`, since the contenders' check allows for no rounding."""
    pool = race.cluster.start_pool(race.reducers)
    command = [str(build.program("allsum")), "bench", "--json", "--in-place", "--no-probe", "-a", "3"]
    command += ["--wire", shape.wire, "--sizes", str(shape.size), "-n", str(CALLS)]
    report = json.loads(finish(race.cluster.start_ranks(command, race.workers, pool.env))[0])
    pool.kill()
    return float(report["results"][0]["in_place"]["p50_seconds"])


def measure(shape: Shape) -> tuple[float, float]:
    """The same, each for its slowest rank."""
    links = shape.workers + shape.reducers
    workers = range(len(shape.workers))
    reducers = range(0 if shape.colocated else len(workers), len(links))
    with Cluster(len(links), links[0], shape.delay_us) as cluster:
        for host, mbit in enumerate(links):
            if mbit != links[0]:
                cluster.set_rate(host, mbit)
        race = Race(cluster, workers, reducers, f"{shape.size}x{CALLS}")
        pool = race.time("allsum")[shape.size] if shape.wire == "exact" else time_on_wire(race, shape)
        return pool, race.time("gloo-ring")[shape.size]


def describe(links: list[int]) -> str:
    return " + ".join(f"{links.count(mbit)} x {mbit}" for mbit in dict.fromkeys(links)) or "none"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("rows", nargs="*", type=int, help=f"from 1 to {len(SHAPES)} (default: all)")
    arguments = parser.parse_args()
    if not all(1 <= row <= len(SHAPES) for row in arguments.rows):
        parser.error(f"rows are from 1 to {len(SHAPES)}")
    prepare(arguments, ["allsum-cli", "contender_allsum", "contender_gloo"], ["gloo_packages"])

    print("| Shape | Workers | Spare hosts | Plan: pool | allsum | Error | Plan: ring | Gloo | Error |")
    print("|---" * 9 + "|")
    worst = 0.0
    for shape in [SHAPES[row - 1] for row in arguments.rows] or SHAPES:
        cells = [shape.name, describe(shape.workers), describe(shape.reducers)]
        for predicted, measured in zip(predict(shape), measure(shape), strict=True):
            error = predicted / measured - 1
            worst = max(worst, abs(error))
            cells += [f"{predicted * 1000:.0f}", f"{measured * 1000:.0f}", f"{error:+.1%}"]
        print("|", " | ".join(cells), "|", flush=True)
    if worst > TOLERANCE:
        sys.exit(f"a prediction is off by {worst:.1%}, which is over {TOLERANCE:.0%}")


if __name__ == "__main__":
    run_main(main)
