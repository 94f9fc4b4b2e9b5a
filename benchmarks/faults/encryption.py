#!/usr/bin/env python3
"""Compares all-reduce with and without ALLSUM_ENCRYPT=1, on a limited link and where CPU is the limit."""

import json
import os
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rig import Cluster, LabError, finish, parser, programs_for, require_lab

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


def measure(cluster: Cluster, programs: Path, row: Row, encrypt: bool) -> Cost:
    hosts = range(WORKERS, WORKERS + REDUCERS)
    pool = cluster.start_pool(programs / "allsum-server", hosts, env={"ALLSUM_ENCRYPT": str(int(encrypt))})
    bench: list[str | Path | int] = [programs / "allsum", "bench", "--in-place", "--json"]
    bench += ["--sizes", row.size, "-n", row.calls]
    report = json.loads(finish(cluster.start_ranks(bench, range(WORKERS), pool.env))[0])
    before = children_cpu()
    pool.kill()
    return Cost(report["results"][0]["in_place"]["p50_seconds"], children_cpu() - before)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=int, default=3, help="of each row, with and without in turn")
    options = arguments.parse_args()
    if options.runs < 1:
        arguments.error("--runs must be at least 1")
    require_lab()
    programs = programs_for(options, "allsum-cli")

    print(f"{'Mbit/s':>10}{'bytes':>10}{'plain ms':>10}{'TLS ms':>10}{'ratio':>7}  of the reducers' CPU")
    for row in ROWS:
        with Cluster(WORKERS + REDUCERS, row.mbit) as cluster:
            runs = [
                [measure(cluster, programs, row, on) for on in (False, True)] for _ in range(options.runs)
            ]
        plain, tls = (Cost(*map(median, zip(*side, strict=True))) for side in zip(*runs, strict=True))
        print(
            f"{row.mbit or 'unlimited':>10}{row.size:10}{plain.seconds * 1e3:10.3f}{tls.seconds * 1e3:10.3f}"
            f"{tls.seconds / plain.seconds:7.2f}{tls.reducer_cpu / plain.reducer_cpu:6.2f}",
            flush=True,
        )


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"FAILED: {error}")
