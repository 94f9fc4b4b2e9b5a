"""The speed targets of the int8 wire.

An error is the distance from the fp64 sum over that sum's norm, in the worst stretch of the buffer. A job's
first calls are slower, until its chunks fit the link.
"""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fast_rows import TURNS
from figures import MIB, Figure, Session
from link_rows import percent_of_link

from support.lab.cluster import Cluster
from support.paths import build
from support.processes import Command, Pool, finish

SIZE = 16 * MIB


class WireRun(NamedTuple):
    seconds: float  # the median call's
    mean_seconds: float
    error: float
    worker_cpu: float  # seconds a call, of all together
    reducer_cpu: float


def run_on_wire(cluster: Cluster, hosts: Sequence[int], pool: Pool, wire: str, calls: int) -> WireRun:
    before = sum(each.cpu_seconds() for each in pool.reducers)
    command: Command = [build.program("wire_workload"), f"{SIZE}x{calls}"]
    printed = finish(cluster.start_ranks(command, hosts, {**pool.env, "ALLSUM_WIRE": wire}))
    seconds, means, cpu, errors = zip(*(map(float, line.split()) for line in printed), strict=True)
    reducer_cpu = sum(each.cpu_seconds() for each in pool.reducers) - before
    return WireRun(max(seconds), max(means), max(errors), sum(cpu), reducer_cpu / (calls + 1))


def int8(session: Session) -> Iterator[Figure]:
    """With a quarter of the pool, the exact wire's time would be four times the link's."""
    for reducers, target in [(8, 3.4), (2, None)]:
        with Cluster(8 + reducers, 100) as cluster:
            pool = cluster.start_pool(range(8, cluster.hosts))
            run = run_on_wire(cluster, range(8), pool, "int8", 21)
        speed = percent_of_link(SIZE, run.seconds, cluster.mbit) / 100
        yield Figure(
            f"16 MiB as int8, 8 workers, {reducers} reducers: speed over the link's", speed, "x", target
        )
        mean_speed = speed * run.seconds / run.mean_seconds
        yield Figure("  by the mean, with the first, slower calls", mean_speed, "x")
        yield Figure("  the largest error at any scale", 100 * run.error, "%", at_most=1)


def int8_cpu(session: Session) -> Iterator[Figure]:
    """Unlimited links. Each figure is the int8 wire's over the exact one's."""
    for shape, hosts, reducers in [
        ("4 ranks", range(4), 4),
        ("3 hosts of 8 ranks", sorted(8 * [0, 1, 2]), 20),
    ]:
        with Cluster(4 + reducers) as cluster:
            pool = cluster.start_pool(range(4, cluster.hosts))
            turns = [
                [run_on_wire(cluster, hosts, pool, wire, 50) for wire in ("int8", "exact")]
                for _ in range(TURNS)
            ]
        for what, ratios in [
            (f"{shape}, {reducers} reducers: workers' CPU", [a.worker_cpu / b.worker_cpu for a, b in turns]),
            ("  reducers' CPU", [a.reducer_cpu / b.reducer_cpu for a, b in turns]),
            ("  time", [a.seconds / b.seconds for a, b in turns]),
        ]:
            yield Figure(what, statistics.median(ratios), "x the exact wire's", at_most=1)


ROWS = (int8, int8_cpu)
