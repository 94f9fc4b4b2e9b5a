"""How each contender is started in the lab. Workers are the first hosts and reducers the rest."""

import math
import re
import shlex
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from support.lab.cluster import LAB, Cluster
from support.paths import build
from support.processes import Command, HarnessError, finish

TIMEOUT_SECONDS = 3600


def slowest(printed: Sequence[str], ranks: int) -> dict[int, float]:
    """The slowest rank's seconds by size, from the ranks' lines of "BYTES SECONDS"."""
    times: dict[int, list[float]] = {}
    for size, seconds in re.findall(r"^(\d+) ([\d.]+)$", "\n".join(printed), re.MULTILINE):
        times.setdefault(int(size), []).append(float(seconds))
    if {len(by_rank) for by_rank in times.values()} != {ranks}:
        raise HarnessError(f"expected a time for each size from each of {ranks} ranks, and got {times}")
    return {size: max(by_rank) for size, by_rank in times.items()}


@dataclass
class Race:
    cluster: Cluster
    workers: range
    reducers: range
    steps: str  # as benchmarks/allreduce/timing.hpp reads it
    star_chunk: int | None = None
    star_window: int | None = None
    reducer_flags: Command = ()

    def time(self, contender: str) -> dict[int, float]:
        """Runs it, and gives its seconds by size."""
        return slowest(CONTENDERS[contender].run(self), len(self.workers))


@dataclass
class Contender:
    run: Callable[[Race], list[str]]  # gives what the ranks printed
    targets: tuple[str, ...]
    package_lists: tuple[str, ...] = ()


def run_allsum(race: Race) -> list[str]:
    pool = race.cluster.start_pool(race.reducers, race.reducer_flags)
    ranks = race.cluster.start_ranks([build.program("contender_allsum"), race.steps], race.workers, pool.env)
    printed = finish(ranks, TIMEOUT_SECONDS)
    pool.kill()
    return printed


def star_shape(race: Race) -> tuple[int, int]:
    """Chunk bytes and window: small chunks keep slow links busy, and the window covers the round trip."""
    in_flight, chunk = 2 << 20, 256 << 10
    if race.cluster.mbit:
        round_trip_bytes = race.cluster.mbit / 8 * 2 * race.cluster.delay_us
        in_flight = (32 << 10) + int(2.5 * round_trip_bytes / len(race.reducers))
        chunk = 1 << max(13, math.ceil(math.log2(in_flight / 16)))
    chunk = race.star_chunk or chunk
    return chunk, race.star_window or max(2, math.ceil(in_flight / chunk))


def run_star(race: Race) -> list[str]:
    program = build.program("star_floor")
    addresses = [race.cluster.address(host) for host in race.reducers]
    shape: list[str | int] = [race.steps, len(race.workers), *star_shape(race), *addresses]
    servers = race.cluster.start_ranks([program, "server", *shape], race.reducers)
    workers = race.cluster.start_ranks([program, "worker", *shape], race.workers)
    return finish(workers + servers, TIMEOUT_SECONDS)


def run_gloo(algorithm: str, race: Race) -> list[str]:
    store = tempfile.mkdtemp(dir=race.cluster.folder)
    ranks = race.cluster.start_ranks(
        [build.program("contender_gloo"), race.steps, algorithm, store], race.workers
    )
    return finish(ranks, TIMEOUT_SECONDS)


def run_mpi(algorithm: int, race: Race) -> list[str]:
    hosts = {race.cluster.address(host): host for host in race.workers}
    # mpirun calls this as it would ssh.
    agent = race.cluster.folder / "lab-shell"
    cases = "".join(f"{address}) host={host} ;; " for address, host in hosts.items())
    agent.write_text(
        f'#!/bin/sh\ncase $1 in {cases}esac\nshift\nexec {shlex.quote(str(LAB))} exec "$host" sh -c "$*"\n'
    )
    agent.chmod(0o700)
    settings = {
        "plm_rsh_agent": str(agent),
        "plm_rsh_no_tree_spawn": "1",
        "pml": "ob1",
        "btl": "tcp,self",
        "mpi_yield_when_idle": "1",  # the ranks outnumber the cores
        "coll_tuned_use_dynamic_rules": "1",
        "coll_tuned_allreduce_algorithm": str(algorithm),
    }
    command = ["mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none", "--host", ",".join(hosts)]
    command += [word for name, value in settings.items() for word in ("--mca", name, value)]
    command += [str(build.program("contender_mpi")), race.steps]
    return [race.cluster.run(0, command, {"TMPDIR": str(race.cluster.folder)}, TIMEOUT_SECONDS)]


GLOO_ALGORITHMS = ["ring", "ring-chunked", "ring-whole", "halving-doubling", "bcube"]
MPI_ALGORITHMS = {
    "ring": 4,
    "default": 0,
    "linear": 1,
    "nonoverlapping": 2,
    "recursive-doubling": 3,
    "segmented-ring": 5,
    "rabenseifner": 6,
}

CONTENDERS = {
    "allsum": Contender(run_allsum, ("contender_allsum", "allsum-server")),
    "star": Contender(run_star, ("star_floor",)),
    **{
        f"gloo-{name}": Contender(partial(run_gloo, name), ("contender_gloo",), ("gloo_packages",))
        for name in GLOO_ALGORITHMS
    },
    **{
        f"mpi-{name}": Contender(partial(run_mpi, number), ("contender_mpi",), ("mpi_packages",))
        for name, number in MPI_ALGORITHMS.items()
    },
}
