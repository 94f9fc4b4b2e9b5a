#!/usr/bin/env python3
"""Times a job's way through lost and added workers in the lab. Fails on a wrong bit or a missed target.

A time runs from the fault until every rank has summed in the new generation. Then client/examples/elastic.py
trains while workers are killed and added, and one process must get the same weights from their logs.
"""

import itertools
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support.lab import elastic_replay
from support.lab.building import at_least, make_parser, prepare, run_main
from support.lab.cluster import REDUCER_PORT, Cluster
from support.lab.elastic import ElasticJob
from support.lab.elastic_replay import EXAMPLE, Line, read_log
from support.lab.harness import reports
from support.paths import REPOSITORY, build
from support.processes import PATIENCE, Command, HarnessError, Process, finish, wait_until

WORKERS = 5
POOL = [WORKERS, WORKERS + 1]  # the reducers' hosts
TARGET = 2  # seconds, for every figure
HOST_SILENCE = 10
WORDS = 1 << 17  # calls of 1 MiB, so that a rank is in one nearly all the time


class Layout(NamedTuple):
    name: str
    hosts: Sequence[int]  # of the ranks
    run_flags: Command | None = None  # with these, `allsum run` starts each rank


LAYOUTS = [
    Layout("Five hosts", range(WORKERS)),
    Layout("Three hosts of two ranks", [0, 0, 1, 1, 2, 2]),
    Layout("Five hosts with own reducers", range(WORKERS), []),
    Layout("Five hosts that are the pool", range(WORKERS), ["--colocate"]),
]


def start_job(cluster: Cluster, layout: Layout) -> ElasticJob:
    env = {
        "ALLSUM_SILENCE": "",
        "ALLSUM_HOST_SILENCE": str(HOST_SILENCE),
        "ALLSUM_TOKEN": os.urandom(16).hex(),
    }
    if layout.run_flags:
        env["ALLSUM_SERVERS"] = ",".join(f"{cluster.address(host)}:{REDUCER_PORT}" for host in layout.hosts)
    else:
        env = cluster.start_pool(POOL, env=env).env
    under: Command = (
        [] if layout.run_flags is None else [build.program("allsum"), "run", *layout.run_flags, "--"]
    )
    job = ElasticJob(cluster, layout.hosts, env, WORDS, under)
    time.sleep(0.5 + random.random())
    return job


def kill(job: ElasticJob, host: int) -> float:
    start = time.monotonic()
    for worker in job.drop([host]):
        worker.kill()
    return job.wait_for_members() - start


def cut(job: ElasticJob, host: int) -> float:
    start = time.monotonic()
    job.cluster.cut(host)
    cut_off = job.drop([host])
    seconds = job.wait_for_members() - start - HOST_SILENCE
    job.cluster.mend(host)
    for worker in cut_off:
        job.expect_given_up(worker)
    return seconds


def join(job: ElasticJob, host: int) -> float:
    """Counts from the joiner's start, which is before the members' next regroup."""
    kill(job, host)
    joiner = job.add(host)
    return job.wait_for_members() - reports(joiner)[0]["started_at"]


EVENTS: dict[str, Callable[[ElasticJob, int], float]] = {
    "host killed, until all sum": kill,
    "host cut off, less the limit": cut,
    "rank joins, until all sum": join,
}


def show(name: str, times: list[float]) -> bool:
    """Whether the target is met."""
    is_met = max(times) < TARGET
    print(
        f"{name:62}{median(times):8.3f}{max(times):8.3f}{TARGET:8}{'' if is_met else '  MISSED'}", flush=True
    )
    return is_met


def time_event(layout: Layout, name: str, runs: int, mbit: int) -> bool:
    times = []
    for host in itertools.islice(itertools.cycle(sorted(set(layout.hosts))), runs):
        with Cluster(WORKERS + len(POOL), mbit) as cluster:
            job = start_job(cluster, layout)
            times.append(EVENTS[name](job, host))
            job.stop()
    return show(f"{layout.name}: {name}", times)


class Training:
    """The example, with one worker on each host."""

    def __init__(self, cluster: Cluster) -> None:
        venv = subprocess.check_output([REPOSITORY / "scripts/python-env", "torch"], text=True).strip()
        self.python = Path(venv, "bin/python")
        self.command: Command = [self.python, EXAMPLE, "--steps", 10**9]
        self.cluster = cluster
        self.env = {
            **cluster.start_pool(POOL).env,
            "ALLSUM_JOB": "example",
            "ALLSUM_PREFIX": str(build.folder),
            "PYTHONPATH": str(REPOSITORY / "client/python"),
        }
        self.workers = cluster.start_ranks(self.command, range(WORKERS), self.env)
        self.hosts = {worker: host for host, worker in enumerate(self.workers)}  # of the members, by rank
        self.wait_for_members()

    def kill(self, rank: int) -> float:
        victim = list(self.hosts)[rank]
        del self.hosts[victim]
        start = time.monotonic()
        victim.kill()
        return self.wait_for_members() - start

    def add(self) -> float:
        """Counts from when the joiner has loaded torch, and includes the copy of the state."""
        host = min(set(range(WORKERS)) - set(self.hosts.values()))
        joiner = self.cluster.start(host, [*self.command, "--join"], self.env)
        self.workers.append(joiner)
        self.hosts[joiner] = host
        joiner.wait_for_output("waiting for the other workers")
        start = time.monotonic()
        return self.wait_for_members() - start

    def wait_for_members(self) -> float:
        wait_until("all to train", lambda: {line.world_size for line in self._latest()} == {len(self.hosts)})
        return time.monotonic()

    def stop(self) -> list[Line]:
        """Gives each member's line for the last step that all have logged."""
        before = max(line.step for line in self._latest())
        wait_until("more steps", lambda: min(line.step for line in self._latest()) > before)
        last = min(line.step for line in self._latest())
        for worker in self.hosts:
            worker.popen.terminate()
        logs = finish(list(self.hosts), PATIENCE)
        return [line for log in logs for line in read_log(log) if line.step == last]

    def replay(self, timeout: float) -> dict[int, str]:
        """Gives the weights at each logged step. Raises if a worker's were different."""
        log = self.cluster.folder / "training.log"
        log.write_text("".join(worker.out() for worker in self.workers))
        out = self.cluster.run(0, [self.python, elastic_replay.__file__, log], self.env, timeout)
        return {int(step): weights for step, weights in map(str.split, out.splitlines())}

    def _latest(self) -> list[Line]:
        return [latest_line(worker) for worker in self.hosts]


def latest_line(worker: Process) -> Line:
    if not worker.running():
        raise worker.failure()
    return (read_log(worker.out()[-1000:]) or [Line(0, 0, 0, 0, 0, "")])[-1]


def train(minutes: float, interval: float, mbit: int) -> bool:
    kills: list[float] = []
    joins: list[float] = []
    with Cluster(WORKERS + len(POOL), mbit) as cluster:
        training = Training(cluster)
        start = time.monotonic()
        for event in range(1, max(2, int(minutes * 60 / interval)) + 1):
            time.sleep(max(0, start + event * interval - time.monotonic()))
            size = len(training.hosts)
            if size == WORKERS or (size > 2 and joins and random.random() < 0.4):
                kills.append(training.kill(0 if len(kills) % 3 == 0 else random.randrange(size)))
            else:
                joins.append(training.add())
        lines = training.stop()
        is_met = show(f"The example: {len(kills)} killed, until all train", kills)
        is_met &= show(f"The example: {len(joins)} joined, until all train", joins)
        last = lines[0]
        replayed = training.replay(PATIENCE + 300 * minutes)[last.step]
    if [line.weights for line in lines] != [replayed] * last.world_size:
        raise HarnessError(f"the replay has the weights {replayed}, and the ranks have {lines}")
    print(
        f"After {last.step} steps and {last.generation} changes the loss is {last.loss}, and all "
        f"{last.world_size} ranks and the replay have the weights {replayed}"
    )
    return is_met


def main() -> int:
    arguments = make_parser(__doc__)
    arguments.add_argument("--runs", type=at_least(0), default=3, help="of each event, from rank 0's host on")
    arguments.add_argument("--minutes", type=float, default=10, help="of the example; 0 leaves it out")
    arguments.add_argument("--interval", type=at_least(1), default=15, help="seconds between its changes")
    arguments.add_argument("--mbit", type=int, default=200, help="the rate of each link")
    options = arguments.parse_args()
    prepare(options, ["allsum-cli", "elastic-worker"])

    print(f"{'seconds':62}{'median':>8}{'worst':>8}{'target':>8}")
    rows = itertools.product(LAYOUTS, EVENTS) if options.runs > 0 else ()
    are_met = [time_event(layout, event, options.runs, options.mbit) for layout, event in rows]
    if options.minutes > 0:
        are_met.append(train(options.minutes, options.interval, options.mbit))
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    run_main(main)
