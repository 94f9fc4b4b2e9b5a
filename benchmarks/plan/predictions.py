#!/usr/bin/env python3
"""Sets what `allsum plan` predicts beside what the lab measures, for allsum and Gloo's ring. Needs root.

A plan is made from the links' nominal rates alone. The gradients are 16 MiB of fp32.
Rows that name a parallelism run the PyTorch backend, which starts the workers' own reducers.
They have no ring beside them, since Gloo's has no reduce-scatter and does not combine a host's ranks.
Run it on an idle machine: busy cores delay every hop of a ring.
"""

import contextlib
import functools
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "allreduce"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "pytorch"))
from contenders import Race
from lab_ranks import enter_torch_environment

from support.lab.building import make_parser, prepare, run_main
from support.lab.cluster import Cluster
from support.paths import build
from support.processes import finish

TOLERANCE = 0.10
SIZE = 16 << 20


@dataclass
class Shape:
    name: str
    workers: list[int]  # each one's link in Mbit/s
    reducers: list[int]
    colocated: bool = False
    delay_us: int = 0
    wire: str = "exact"
    calls: int = 6
    size: int = SIZE
    parallelism: str | None = None
    ranks: int = 1  # on each worker


def on_torch(
    name: str, parallelism: str, workers: int, reducers: int, ranks: int = 1, size: int = SIZE
) -> Shape:
    return Shape(
        name,
        [100] * workers,
        [100] * reducers,
        reducers < workers,
        size=size,
        parallelism=parallelism,
        ranks=ranks,
    )


SHAPES = [
    Shape("Full pool", [200] * 4, [200] * 4),
    Shape("Full pool", [100] * 8, [100] * 8),
    Shape("Two workers", [200] * 2, [200] * 2),
    Shape("Too small", [200] * 4, [200] * 2),
    Shape("Too small", [200] * 6, [200] * 5),
    Shape("Slower reducers", [200] * 3, [64] * 10),
    Shape("Slower and too few", [200] * 4, [100] * 6),
    Shape("Faster reducers", [100] * 6, [300] * 2),
    Shape("Unequal reducers", [200] * 4, [200, 200, 100, 100], calls=9),  # to find its shares
    Shape("One slow worker", [200, 200, 200, 100], [200] * 4),
    Shape("Colocated", [200] * 4, [], colocated=True),
    Shape("Mixed", [200] * 4, [200] * 2, colocated=True),
    Shape("2 ms apart", [200] * 4, [200] * 4, delay_us=2000),
    Shape("Full pool, int8", [200] * 4, [200] * 4, wire="int8"),
    Shape("Quarter pool, int8", [200] * 4, [200], wire="int8"),
    on_torch("DDP, 4 ranks a host", "ddp", 3, 3, ranks=4),
    on_torch("DDP, own reducers alone", "ddp", 4, 0, ranks=2),
    on_torch("DDP, own reducers and one", "ddp", 4, 1, ranks=2),
    on_torch("Hybrid, 2 ranks a host", "hybrid", 4, 4, ranks=2),
    on_torch("Hybrid, own reducers and two", "hybrid", 4, 2, ranks=2),
    on_torch("FSDP", "fsdp", 8, 8),
    on_torch("FSDP, 2 ranks a host", "fsdp", 4, 4, ranks=2),
    on_torch("FSDP, own reducers and two", "fsdp", 4, 2, ranks=2),
    # With 16 MiB a host's part of a layer is one piece, and turns overlap less than in any real model.
    on_torch("FSDP, own reducers alone, 32 MiB", "fsdp", 4, 0, ranks=2, size=2 * SIZE),
]


def predict(shape: Shape) -> tuple[float, float]:
    """Seconds for allsum and for the ring, from nominal rates alone."""
    command = [str(build.program("allsum")), "plan", "--json", "--bytes", str(shape.size)]
    command += ["--workers", str(len(shape.workers)), "--worker-gbps", f"{min(shape.workers)}M"]
    command += ["--wire", shape.wire, "--parallelism", shape.parallelism or "ddp"]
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
    command += ["--wire", shape.wire, "--sizes", str(shape.size), "-n", str(shape.calls)]
    report = json.loads(finish(race.cluster.start_ranks(command, race.workers, pool.env))[0])
    pool.kill()
    return float(report["results"][0]["in_place"]["p50_seconds"])


@contextlib.contextmanager
def lab_of(links: Sequence[int], delay_us: int) -> Iterator[Cluster]:
    with Cluster(len(links), links[0], delay_us) as cluster:
        for host, mbit in enumerate(links):
            if mbit != links[0]:
                cluster.set_rate(host, mbit)
        yield cluster


@functools.cache
def time_ring(links: tuple[int, ...], delay_us: int) -> float:
    with lab_of(links, delay_us) as cluster:
        return Race(cluster, range(len(links)), range(0), f"{SIZE}x3").time("gloo-ring")[SIZE]


def time_pool(shape: Shape) -> float:
    workers = range(len(shape.workers))
    with lab_of(shape.workers + shape.reducers, shape.delay_us) as cluster:
        if shape.parallelism:
            from steps import time_step  # it imports torch

            return time_step(cluster, len(workers), shape.ranks, shape.parallelism, shape.size)
        reducers = range(0 if shape.colocated else len(workers), cluster.hosts)
        race = Race(cluster, workers, reducers, f"{shape.size}x{shape.calls}")
        return race.time("allsum")[shape.size] if shape.wire == "exact" else time_on_wire(race, shape)


def measure(shape: Shape) -> list[float]:
    """Seconds for allsum and for any ring, each on its slowest rank."""
    ring = [] if shape.parallelism else [time_ring(tuple(shape.workers), shape.delay_us)]
    return [time_pool(shape), *ring]


def describe(links: list[int]) -> str:
    return " + ".join(f"{links.count(mbit)} x {mbit}" for mbit in dict.fromkeys(links)) or "none"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("rows", nargs="*", type=int, help=f"from 1 to {len(SHAPES)} (default: all)")
    arguments = parser.parse_args()
    if not all(1 <= row <= len(SHAPES) for row in arguments.rows):
        parser.error(f"rows are from 1 to {len(SHAPES)}")
    prepare(arguments, ["allsum-cli", "contender_allsum", "contender_gloo"], ["gloo_packages"])
    shapes = [SHAPES[row - 1] for row in arguments.rows] or SHAPES
    if any(shape.parallelism for shape in shapes):
        enter_torch_environment()

    print("| Shape | Workers | Spare hosts | Plan: pool | allsum | Error | Plan: ring | Gloo | Error |")
    print("|---" * 9 + "|")
    worst = 0.0
    for shape in shapes:
        cells = [shape.name, describe(shape.workers), describe(shape.reducers)]
        for predicted, measured in zip(predict(shape), measure(shape), strict=False):
            error = predicted / measured - 1
            worst = max(worst, abs(error))
            cells += [f"{predicted * 1000:.0f}", f"{measured * 1000:.0f}", f"{error:+.1%}"]
        print("|", " | ".join(cells + [""] * (9 - len(cells))), "|", flush=True)
    if worst > TOLERANCE:
        sys.exit(f"a prediction is off by {worst:.1%}, which is over {TOLERANCE:.0%}")


if __name__ == "__main__":
    run_main(main)
