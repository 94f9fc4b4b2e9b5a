#!/usr/bin/env python3
"""Compares all-reduce with and without ALLSUM_ENCRYPT=1, on a limited link and where CPU is the limit."""

import json
import os
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support.lab.building import at_least, make_parser, prepare, run_main
from support.lab.cluster import Cluster
from support.paths import build
from support.processes import finish

WORKERS = 2
REDUCERS = 2


class Row(NamedTuple):
    mbit: int
    size: int
    calls: int


class Cost(NamedTuple):
    seconds: float  # of one call
    reducer_cpu: float  # seconds, on all reducers in the whole run


ROWS = [Row(200, 16 << 20, 3), Row(0, 16 << 20, 30), Row(0, 1024, 3000)]


def children_cpu() -> float:
    """Of the children that have ended and been waited for."""
    times = os.times()
    return times.children_user + times.children_system


def measure(cluster: Cluster, row: Row, encrypt: bool) -> Cost:
    hosts = range(WORKERS, WORKERS + REDUCERS)
    pool = cluster.start_pool(hosts, env={"ALLSUM_ENCRYPT": str(int(encrypt))})
    bench: list[str | Path | int] = [build.program("allsum"), "bench", "--in-place", "--json"]
    bench += ["--sizes", row.size, "-n", row.calls]
    report = json.loads(finish(cluster.start_ranks(bench, range(WORKERS), pool.env))[0])
    before = children_cpu()
    pool.kill()
    return Cost(report["results"][0]["in_place"]["p50_seconds"], children_cpu() - before)


def main() -> None:
    arguments = make_parser(__doc__)
    arguments.add_argument(
        "--runs", type=at_least(1), default=3, help="of each row, with and without in turn"
    )
    options = arguments.parse_args()
    prepare(options, ["allsum-server", "allsum-cli"])

    print(f"{'Mbit/s':>10}{'bytes':>10}{'plain ms':>10}{'TLS ms':>10}{'ratio':>7}  of the reducers' CPU")
    for row in ROWS:
        with Cluster(WORKERS + REDUCERS, row.mbit) as cluster:
            runs = [[measure(cluster, row, on) for on in (False, True)] for _ in range(options.runs)]
        plain, tls = (Cost(*map(median, zip(*side, strict=True))) for side in zip(*runs, strict=True))
        print(
            f"{row.mbit or 'unlimited':>10}{row.size:10}{plain.seconds * 1e3:10.3f}{tls.seconds * 1e3:10.3f}"
            f"{tls.seconds / plain.seconds:7.2f}{tls.reducer_cpu / plain.reducer_cpu:6.2f}",
            flush=True,
        )


if __name__ == "__main__":
    run_main(main)
