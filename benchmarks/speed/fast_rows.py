"""The speed targets on unlimited links, where the processor is the limit."""

import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from contenders import Race, slowest
from figures import KIB, MIB, Figure, Session

from support.lab.cluster import Cluster
from support.paths import build
from support.processes import Command, Environment, Pool, finish

TURNS = 5  # allsum and its peer take turns, so that the machine's noise hits both alike


@dataclass
class Run:
    seconds: float  # for a call
    bytes_a_send: float
    worker_cpu: float  # seconds, of all together
    reducer_cpu: float


def run_allsum(
    cluster: Cluster, workers: Sequence[int], pool: Pool, arguments: Command, env: Environment | None = None
) -> Run:
    reducers_before, before = sum(each.cpu_seconds() for each in pool.reducers), os.times()
    command = [build.program("contender_allsum"), *arguments]
    printed = finish(cluster.start_ranks(command, workers, {**pool.env, **(env or {})}))
    after = os.times()
    (seconds,) = slowest(printed, len(workers)).values()
    return Run(
        seconds,
        statistics.mean(map(float, re.findall(r"bytes a send: (\S+)", "".join(printed)))),
        after.children_user + after.children_system - before.children_user - before.children_system,
        sum(each.cpu_seconds() for each in pool.reducers) - reducers_before,
    )


def big_pool(session: Session) -> Iterator[Figure]:
    size, workers = 96 * MIB, range(4)
    steps = f"{size}x6"
    with Cluster(4 + 24) as cluster:
        star = Race(cluster, workers, range(4, 28), steps, 256 * KIB, 4)
        pool = cluster.start_pool(star.reducers)
        turns = [
            (
                star.time("star")[size],
                run_allsum(cluster, workers, pool, [steps]),
                run_allsum(cluster, workers, pool, [steps, 256 * KIB, 64]),
            )
            for _ in range(TURNS)
        ]
    for what, target, runs in [
        ("96 MiB, 24 reducers", 1.25, [(floor, whole) for floor, whole, _ in turns]),
        ("The same in calls of 256 KiB", 1.5, [(floor, posted) for floor, _, posted in turns]),
    ]:
        ratio = statistics.median(run.seconds / floor for floor, run in runs)
        yield Figure(f"{what}: time over the star's", ratio, "x", at_most=target)
        yield Figure(
            "  a worker's mean send", statistics.median(run.bytes_a_send for _, run in runs) / KIB, "KiB"
        )


def fast_ring(session: Session) -> Iterator[Figure]:
    size = 64 * MIB
    with Cluster(16) as cluster:
        race = Race(cluster, range(8), range(8, 16), f"{size}x6")
        ratios = [race.time("allsum")[size] / race.time("gloo-ring")[size] for _ in range(TURNS)]
    yield Figure("64 MiB, 8 workers: time over Gloo's ring", statistics.median(ratios), "x", at_most=1.15)


def cores(session: Session) -> Iterator[Figure]:
    """A core's Gbit/s counts the bytes that come in; as many go out.

    To time another OpenSSL, put it in LD_LIBRARY_PATH.
    """
    size, calls, workers = 96 * MIB, 40, range(4)
    gbit = len(workers) * size * calls * 8e-9
    for reducers in (4, 24):
        with Cluster(4 + reducers) as cluster:
            pool = cluster.start_pool(range(4, cluster.hosts))
            plain, tls = (
                run_allsum(cluster, workers, pool, [f"{size}x{calls - 1}"], {"ALLSUM_ENCRYPT": encrypts})
                for encrypts in "01"
            )
        yield Figure(f"4 workers, {reducers} reducers", gbit / plain.worker_cpu, "Gbit/s a worker core")
        yield Figure("  the reducers", gbit / plain.reducer_cpu, "Gbit/s a reducer core")
        yield Figure("  a worker's mean send", plain.bytes_a_send / KIB, "KiB")
        for side, ratio in [
            ("workers", tls.worker_cpu / plain.worker_cpu),
            ("reducers", tls.reducer_cpu / plain.reducer_cpu),
        ]:
            yield Figure(f"  the {side}' CPU a byte with TLS over plain", ratio, "x", at_most=1.8)


def crowd(session: Session) -> Iterator[Figure]:
    total, size, memory_mib = 8 << 30, 4 * MIB, 256
    rates = []
    for workers in (16, 64, 256):
        with Cluster(2) as cluster:
            pool = cluster.start_pool([1], ["--memory", f"{memory_mib}M", "--threads", "1"])
            steps = f"{size}x{total // size // workers - 1}"
            run = run_allsum(cluster, [0] * workers, pool, [steps], {"ALLSUM_SHARED_MEMORY": "0"})
            rates.append(total * 8e-9 / run.reducer_cpu)
            peak_mib = pool.reducers[0].memory_mib()
        yield Figure(f"{workers} workers on one reducer", rates[-1], "Gbit/s a reducer core")
        yield Figure("  its peak memory", peak_mib, "MiB", at_most=memory_mib)
    yield Figure("The most CPU a byte over the least", max(rates) / min(rates), "x", at_most=1.5)


ROWS = (big_pool, fast_ring, cores, crowd)
