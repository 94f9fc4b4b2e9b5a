"""Jobs in the lab or on loopback, with the handles that a test or a benchmark needs to break them."""

import re
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path
from signal import SIGUSR1

from support.lab.cluster import Cluster
from support.paths import build
from support.processes import PATIENCE, Command, Environment, HarnessError, Process, finish, wait_until

Report = dict[str, float]  # one line of a checked-worker's output


class Loopback(Cluster):
    """Hosts that are only addresses on this machine's loopback. It needs no root, and cannot cut links."""

    def __init__(self, hosts: int) -> None:
        super().__init__(hosts)
        self._network = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"

    def address(self, host: int) -> str:
        return f"{self._network}.{host + 1}"

    def _on(self, host: int) -> Command:
        return ["env", f"NCCL_HOSTID={self.name}{host}"]

    def _lab(self, *_: str | int) -> str:
        return ""

    def _down(self) -> None:
        pass


def start_nccl_ranks(
    cluster: Cluster, command: Command, hosts: Iterable[int], env: Environment
) -> tuple[list[Process], Path]:
    """Starts a program that drives the plugin as NCCL does. Also gives the folder in which its ranks meet."""
    folder = tempfile.mkdtemp(dir=cluster.folder)
    variables = {"DRIVER_FOLDER": folder, "NCCL_NET_PLUGIN": str(build.library("libnccl-net-allsum.so"))}
    return cluster.start_ranks(command, hosts, {**variables, **env}), Path(folder)


def _parse(line: str) -> Report:
    return {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)", line)}


def reports(worker: Process) -> list[Report]:
    return [_parse(line) for line in worker.out().split("\n")[:-1]]


def latest(worker: Process) -> Report:
    """Empty before the first. Raises if the worker has failed."""
    if not worker.running() and worker.popen.returncode != 0:
        raise worker.failure()
    lines = worker.out().rsplit("\n", 2)
    return _parse(lines[-2]) if len(lines) > 1 else {}


def failure_times(worker: Process) -> Report:
    """Waits for a worker to fail, and gives `failed_at` and `aborted_at`."""
    worker.wait()
    return _parse(worker.err())


class Job:
    """Checked workers on the first hosts, and their reducers on the next."""

    def __init__(self, cluster: Cluster, workers: int, reducers: int, env: Environment | None = None) -> None:
        self.cluster = cluster
        self.worker_hosts = range(workers)
        self.reducer_hosts = range(workers, workers + reducers)
        self.worker_program = build.program("checked-worker")
        pool = cluster.start_pool(self.reducer_hosts, env=env)
        self.reducers, self.env = pool.reducers, pool.env
        self.workers: list[Process] = []

    def start(self, most_bytes: int = 256 << 10, wrapper: Command = ()) -> "Job":
        command: Command = [*wrapper, self.worker_program, most_bytes]
        self.workers = self.cluster.start_ranks(command, self.worker_hosts, self.env)
        self.wait_for_reducers(len(self.reducers))
        return self

    def restart_reducer(self, index: int, host: int | None = None) -> None:
        place = self.reducer_hosts[index] if host is None else host
        self.reducers[index] = self.cluster.start_pool([place], env=self.env).reducers[0]

    def wait_for_reducers(self, count: int, timeout: float = PATIENCE) -> None:
        """Until every worker has finished another step, with that many in use."""
        for worker in self.workers:
            before = latest(worker)

            def arrived(worker: Process = worker, before: Report = before) -> bool:
                return (report := latest(worker)) != before and report["reducers_in_use"] == count

            wait_until(f"{worker.name} to use {count} reducers", arrived, timeout)

    def longest_step(self) -> float:
        return max(r["longest_step"] for worker in self.workers for r in reports(worker))

    def stop(self) -> list[Report]:
        """Raises unless every rank exits with 0, which a rank does only if all its results were right."""
        self.workers[0].popen.send_signal(SIGUSR1)
        finish(self.workers, PATIENCE)
        return [latest(worker) for worker in self.workers]

    def expect_recovery(self, reducers_left: int, failovers: int = 1) -> float:
        """Stops the job once it has recovered, checks counters and warnings, and gives the longest step."""
        self.wait_for_reducers(reducers_left)
        for worker, report in zip(self.workers, self.stop(), strict=True):
            expect(report["failovers"] == failovers, f"{failovers} failovers", worker)
            expect(worker.err().count("is out of use") == failovers, f"{failovers} warnings", worker)
        return self.longest_step()

    def expect_loss(self, rank: int) -> float:
        """Waits for the other ranks to fail and name this one. Gives when the last one failed."""
        others = [worker for worker in self.workers if worker is not self.workers[rank]]
        last = max(failure_times(worker)["failed_at"] for worker in others)
        for worker in others:
            expect(f"lost rank {rank}" in worker.err().splitlines()[-1], f"rank {rank} to be named", worker)
        return last


def expect(condition: bool, what: str, process: Process) -> None:
    if not condition:
        raise HarnessError(f"expected {what} from {process.name}: {process.err()}")
