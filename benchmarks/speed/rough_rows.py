"""The speed targets on networks that are not clean, and on pools that several jobs share."""

import re
import statistics
import time
from collections.abc import Iterable, Iterator
from itertools import pairwise

from contenders import Race
from figures import KIB, MIB, Figure, Session

from support.lab.cluster import Cluster
from support.paths import build
from support.processes import Environment, HarnessError, Process, finish, wait_until


def loss(session: Session) -> Iterator[Figure]:
    """A mean and not a median, since the calls that lose most are the point."""
    size, steps = 4 * MIB, 8
    for share, target in [(0.001, 1.5), (0.01, 1.1)]:
        with Cluster(16, 50) as cluster:
            cluster.lose(share)
            # The times are by size, so each step has a size of its own.
            sizes = ",".join(f"{size + 4 * step}x1" for step in range(steps))
            race = Race(cluster, range(8), range(8, 16), sizes, reducer_flags=("--threads", 8))
            ours, ring = (statistics.mean(race.time(name).values()) for name in ("allsum", "gloo-ring"))
        yield Figure(f"{share:.1%} of packets lost: speed over Gloo's ring", ring / ours, "x", target)


class Loop:
    """A job that makes calls of one size for a time. It has finished a call once this is made."""

    def __init__(
        self, cluster: Cluster, hosts: Iterable[int], env: Environment, size: int, seconds: int
    ) -> None:
        self.ranks = cluster.start_ranks([build.program("speed_workload"), "loop", size, seconds], hosts, env)
        self.start = time.monotonic()
        wait_until("the first call", lambda: self.ranks[0].out() or not self.ranks[0].running())

    def ends(self, since: float = 0, until: float = float("inf")) -> list[float]:
        """Waits for the job. Gives the times at which calls ended, within those seconds of its start."""
        times = map(float, finish(self.ranks)[0].split())
        return [each for each in times if since <= each - self.start <= until]

    def mean_call(self, since: float = 0) -> float:
        return statistics.mean(end - start for start, end in pairwise(self.ends(since)))


def expect_named(rank_0: Process, address: str) -> None:
    if set(re.findall(r"reducer (\S+):\d+ is slow", rank_0.err())) != {address}:
        raise HarnessError(f"the log does not name the slow reducer, and it alone: {rank_0.err()}")


def crawling_reducer(session: Session) -> Iterator[Figure]:
    """From 15 s on, for long enough to include the tries at giving it a share again."""
    with Cluster(9, 50) as cluster:
        cluster.set_rate(6, 1)
        pool = cluster.start_pool(range(4, 9))
        slow = Loop(cluster, range(4), pool.env, 64 * KIB, 45)
        with_it = slow.mean_call(since=15)
        pool.reducers[2].kill()
        dead = Loop(cluster, range(4), pool.env, 64 * KIB, 10).mean_call(since=3)
        yield Figure(
            "One reducer at 1 of 50 Mbit/s: time over that with it dead", with_it / dead, "x", at_most=1.5
        )
        expect_named(slow.ranks[0], cluster.address(6))


def neighbour(session: Session) -> Iterator[Figure]:
    mbit, size, moves, stay, recovery = 200, 4 * MIB, 12, 3, 40
    noisy_until = moves * stay
    done = {}
    with Cluster(8, mbit) as cluster:
        pool = cluster.start_pool(range(4, 8))
        quiet = Loop(cluster, range(4), {**pool.env, "ALLSUM_BALANCE": "0"}, size, 6).mean_call(since=1)
        for balances, seconds in [("0", noisy_until), ("1", noisy_until + recovery + 6)]:
            job = Loop(cluster, range(4), {**pool.env, "ALLSUM_BALANCE": balances}, size, seconds)
            for move in range(moves):
                cluster.set_rate(4 + move % 4, mbit // 4)
                time.sleep(max(0, job.start + (move + 1) * stay - time.monotonic()))
                cluster.set_rate(4 + move % 4, mbit)
            done[balances] = len(job.ends(until=noisy_until))
        after = job.mean_call(since=noisy_until + recovery)
    yield Figure("A neighbour that moves: calls over those unbalanced", done["1"] / done["0"], "x", 0.95)
    yield Figure(f"  speed {recovery} s after it has gone", 100 * quiet / after, "% of full speed", 97)


def beside_bulk(session: Session) -> Iterator[Figure]:
    workers, reducers, mbit, size = 16, 4, 50, 2 * MIB
    with Cluster(workers + 2 + reducers, mbit) as cluster:
        pool = cluster.start_pool(range(workers + 2, cluster.hosts))
        bulk = Loop(cluster, range(workers), pool.env, size, 12)
        small = Loop(cluster, range(workers, workers + 2), pool.env, KIB, 8).mean_call(since=1)
        best = size * workers / reducers * 8 / (mbit * 1e6)
        yield Figure("1 KiB beside a bulk job", 1e3 * small, "ms a call", at_most=12.4)
        yield Figure("  the bulk job", 100 * best / bulk.mean_call(), "% of the reducers' links", 90)


def make_communicators(ranks: int, reducers: int, flags: list[str], count: int, size: int) -> list[int]:
    """The most communicators, descriptors and threads that any rank had."""
    with Cluster(1 + reducers) as cluster:
        pool = cluster.start_pool(range(1, cluster.hosts), flags)
        command = [str(build.program("speed_workload")), "communicators", str(count), str(size)]
        # Each rank stands for a host.
        printed = finish(cluster.start_ranks(command, [0] * ranks, {**pool.env, "ALLSUM_SHARED_MEMORY": "0"}))
    return [max(map(int, column)) for column in zip(*map(str.split, printed), strict=True)]


def communicators(session: Session) -> Iterator[Figure]:
    _, _, threads_of_one = make_communicators(16, 20, ["--threads", "8"], 1, 16 * MIB)
    _, descriptors, threads = make_communicators(16, 20, ["--threads", "8"], 6, 16 * MIB)
    yield Figure("Six communicators, 16 ranks, 20 reducers", descriptors, "descriptors a rank", at_most=512)
    yield Figure("  its threads", threads, f"({threads_of_one} with one)", at_most=min(6, threads_of_one))
    admitted, _, _ = make_communicators(64, 1, ["--threads", "14", "--memory", "4G"], 300, 0)
    yield Figure("Idle 64-rank communicators on a reducer of 4 GiB", admitted, "", 128)


ROWS = (loss, crawling_reducer, neighbour, beside_bulk, communicators)
