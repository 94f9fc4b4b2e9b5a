#!/usr/bin/env python3
"""Runs checked calls under a fault every few seconds. Fails on a wrong bit, a hang or a leak.

All six collectives run in place, on five ranks of three hosts with their own reducers and a pool of four.
"""

import argparse
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from signal import SIGCONT, SIGSTOP, SIGTERM
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support.lab.building import make_parser, prepare, run_main
from support.lab.cluster import Cluster
from support.lab.harness import Job, Loopback, latest
from support.paths import build
from support.processes import Command, HarnessError, Process, finish, wait_until

HOSTS = 3
RANKS_ON_HOSTS = (0, 0, 1, 1, 2)
REDUCERS = 4
SPARE_HOSTS = 2  # to which reducers move
SILENCE = 2  # seconds
MEMORY_SLACK_MIB = 2
DESCRIPTOR_SLACK = 2


class Usage(NamedTuple):
    mib: float
    descriptors: float


def usage(pid: int) -> Usage:
    """Without shared memory, whose rings become resident only bit by bit."""
    (line,) = (
        line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("RssAnon:")
    )
    return Usage(int(line.split()[1]) / 1024, len(list(Path(f"/proc/{pid}/fd").iterdir())))


def launched(launcher: Process, program: str) -> int:
    """The id of one of the processes that `allsum run` has started."""

    def children(pid: int) -> list[int]:
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    (supervisor,) = children(launcher.popen.pid)
    return next(
        pid for pid in children(supervisor) if Path(f"/proc/{pid}/comm").read_text().strip() == program
    )


class Faults:
    """Each fault is healed before it returns. Reducer 0 is never restarted, so that a leak would show."""

    def __init__(self, job: Job, seed: int) -> None:
        self.job = job
        self.random = random.Random(seed)
        self.places = list(job.reducer_hosts)
        self.all: list[Callable[[], None]] = [
            *(self.kill, self.kill_two, self.terminate),
            *(self.freeze, self.lose_pool, self.kill_another_job),
        ]
        if not isinstance(job.cluster, Loopback):
            self.all += [self.cut_from_all, self.cut_from_one, self.move]

    def kill(self) -> None:
        self._kill([self.random.randrange(1, REDUCERS)])

    def kill_two(self) -> None:
        """The second dies during the recovery from the first."""
        self._kill(self.random.sample(range(1, REDUCERS), 2))

    def terminate(self) -> None:
        index = self.random.randrange(1, REDUCERS)
        self.job.reducers[index].popen.send_signal(SIGTERM)
        finish([self.job.reducers[index]], 60)
        self.job.restart_reducer(index, self.places[index])

    def freeze(self) -> None:
        reducer = self.random.choice(self.job.reducers)
        reducer.popen.send_signal(SIGSTOP)
        self._stay_silent()
        reducer.popen.send_signal(SIGCONT)

    def lose_pool(self) -> None:
        """The job must go on with its own reducers alone."""
        self.job.reducers[0].popen.send_signal(SIGSTOP)
        for reducer in self.job.reducers[1:]:
            reducer.kill()
        self.job.wait_for_reducers(HOSTS)
        self.job.reducers[0].popen.send_signal(SIGCONT)
        for index in range(1, REDUCERS):
            self.job.restart_reducer(index, self.places[index])

    def move(self) -> None:
        """A reducer goes, and the pool's name gains another address in its place."""
        index = self.random.randrange(1, REDUCERS)
        self.job.reducers[index].kill()
        self.places[index] = self.random.choice(
            [host for host in range(HOSTS, self.job.cluster.hosts) if host not in self.places]
        )
        self.job.restart_reducer(index, self.places[index])
        self.job.cluster.name_hosts("pool", self.random.sample(self.places, REDUCERS))

    def cut_from_all(self) -> None:
        self._cut(None)

    def cut_from_one(self) -> None:
        self._cut(self.random.choice(self.job.worker_hosts))

    def kill_another_job(self) -> None:
        victim, survivor = self.job.cluster.start_ranks([self.job.worker_program], [0, 1], self.job.env)
        wait_until("another job to start", lambda: bool(latest(victim)))
        victim.kill()
        survivor.wait(60)
        if "rank 0" not in survivor.err().splitlines()[-1]:
            raise survivor.failure()

    def _kill(self, indices: list[int]) -> None:
        for index in indices:
            self.job.reducers[index].kill()
            time.sleep(self.random.uniform(0, 0.02))
        time.sleep(self.random.choice([0, 0.5]))
        for index in indices:
            self.job.restart_reducer(index, self.places[index])

    def _cut(self, worker: int | None) -> None:
        host = self.random.choice(self.places)
        self.job.cluster.cut(host, worker)
        self._stay_silent()
        self.job.cluster.mend(host)

    def _stay_silent(self) -> None:
        """Waits about the silence limit, so that some faults heal just before or as they are detected."""
        time.sleep(self.random.uniform(0.7, 1.6) * SILENCE)


def show_usage(samples: list[dict[str, Usage]]) -> bool:
    """Prints medians for each fifth of the run, and says whether the last is level with the second."""
    flat = True
    print("\nMiB resident / descriptors, by fifth of the run")
    size = max(1, len(samples) // 5)
    for name in samples[0]:
        fifths = [
            Usage(*(statistics.median(column) for column in zip(*(s[name] for s in part), strict=True)))
            for part in (samples[start : start + size] for start in range(0, len(samples) - size + 1, size))
        ]
        print(f"  {name:10}" + "".join(f"{mib:9.1f} / {descriptors:<4.0f}" for mib, descriptors in fifths))
        early, last = fifths[min(1, len(fifths) - 1)], fifths[-1]
        flat &= last.mib <= early.mib + MEMORY_SLACK_MIB
        flat &= last.descriptors <= early.descriptors + DESCRIPTOR_SLACK
    return flat


def soak(cluster: Cluster, options: argparse.Namespace) -> bool:
    # A large window means a large replay buffer, which looks like a leak as its pages become resident.
    env = {"ALLSUM_SILENCE": str(SILENCE), "ALLSUM_TIMEOUT": "60", "ALLSUM_WINDOW": "2M"}
    env["ALLSUM_ENCRYPT"] = str(int(options.encrypt))
    job = Job(cluster, HOSTS, REDUCERS, env)
    if not isinstance(cluster, Loopback):
        cluster.name_hosts("pool", job.reducer_hosts)
        job.env["ALLSUM_SERVERS"] = "pool"
    command: Command = [build.program("allsum"), "run", "--", job.worker_program]
    job.workers = cluster.start_ranks(command, RANKS_ON_HOSTS, job.env)
    job.wait_for_reducers(REDUCERS + HOSTS)
    faults = Faults(job, options.seed)
    watched = {"reducer 0": job.reducers[0].popen.pid, "own of 0": launched(job.workers[0], "allsum-server")}
    watched |= {f"rank {rank}": launched(worker, "checked-worker") for rank, worker in enumerate(job.workers)}
    counts: Counter[str] = Counter()
    samples: list[dict[str, Usage]] = []
    start = time.monotonic()
    while time.monotonic() - start < options.minutes * 60:
        fault = faults.random.choice(faults.all)
        counts[fault.__name__] += 1
        fault()
        job.wait_for_reducers(REDUCERS + HOSTS, timeout=180)
        samples.append({name: usage(pid) for name, pid in watched.items()})
        if any(latest(worker)["wrong"] for worker in job.workers):
            raise HarnessError("".join(worker.err() for worker in job.workers))
        if len(samples) % 20 == 0:
            print(f"{time.monotonic() - start:.0f} s: {len(samples)} faults", flush=True)
        time.sleep(faults.random.uniform(0, 1))
    ranks = job.stop()

    print(f"\n{counts.total()} faults in {time.monotonic() - start:.0f} s:", end=" ")
    print(", ".join(f"{name.replace('_', ' ')} {count}" for name, count in sorted(counts.items())))
    print(f"each rank: {ranks[0]['calls']:.0f} calls, {ranks[0]['bytes'] / 2**30:.2f} GiB of results")
    print(f"longest pause: {job.longest_step():.2f} s (the silence limit is {SILENCE} s)")
    for name in ("wrong", "failovers", "rejoins", "chunks_replayed", "partial_chunks_dropped"):
        print(f"{name.replace('_', ' ')}, by rank:", *(f"{rank[name]:.0f}" for rank in ranks))
    return show_usage(samples)


def main() -> int:
    arguments = make_parser(__doc__)
    arguments.add_argument("--minutes", type=float, default=30)
    arguments.add_argument("--mbit", type=int, default=50, help="the rate of each link in the lab")
    arguments.add_argument("--seed", type=int, default=1)
    arguments.add_argument("--encrypt", action="store_true")
    arguments.add_argument("--loopback", action="store_true", help="no root, rate limits or partitions")
    options = arguments.parse_args()
    if options.minutes <= 0:
        arguments.error("--minutes must be above zero")
    prepare(options, ["allsum-server", "allsum-cli", "checked-worker"], lab=not options.loopback)
    hosts = HOSTS + REDUCERS + SPARE_HOSTS
    with Loopback(hosts) if options.loopback else Cluster(hosts, options.mbit) as cluster:
        flat = soak(cluster, options)
    print("passed" if flat else "FAILED: memory or descriptors grew")
    return 0 if flat else 1


if __name__ == "__main__":
    run_main(main)
