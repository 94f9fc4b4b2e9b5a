"""A job of checked workers and its pool, in the lab or on loopback, with handles to break them by."""

import argparse
import os
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from signal import SIGUSR1

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lab"))
from building import build
from cluster import Cluster, Command, Environment, LabError, Process, finish, require_lab, wait_until

__all__ = ["Cluster", "LabError", "Process", "finish", "require_lab", "wait_until"]

Report = dict[str, float]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--programs", type=Path, metavar="FOLDER", help="use programs that are built already")
    return result


def programs_for(options: argparse.Namespace, worker: str = "checked-worker") -> Path:
    folder: Path = options.programs or build(["allsum-server", worker])
    return folder.resolve()


class Loopback(Cluster):
    """Hosts that are only addresses on this machine's loopback. It needs no root, and cannot cut links."""

    def __init__(self, hosts: int) -> None:
        super().__init__(hosts)
        self._network = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"

    def address(self, host: int) -> str:
        return f"{self._network}.{host + 1}"

    def start(self, host: int, command: Command, env: Environment | None = None) -> Process:
        words = [str(word) for word in command]
        log = self.folder / str(len(self._processes))
        self._processes.append(Process(Path(words[0]).name, words, {**os.environ, **(env or {})}, log))
        return self._processes[-1]

    def _lab(self, *_: str | int) -> str:
        return ""

    def _down(self) -> None:
        for process in self._processes:
            process.kill()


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


def last_words(worker: Process) -> Report:
    """Waits for a worker to fail, and gives `failed_at` and `aborted_at`."""
    worker.wait(120)
    return _parse(worker.err())


class Job:
    """Workers are on the first hosts and reducers on the next."""

    def __init__(
        self,
        cluster: Cluster,
        programs: Path,
        workers: int,
        reducers: int,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.cluster = cluster
        self.worker_hosts = range(workers)
        self.reducer_hosts = range(workers, workers + reducers)
        self.worker_program = programs / "checked-worker"
        self._server = programs / "allsum-server"
        pool = cluster.start_pool(self._server, self.reducer_hosts, env=env)
        self.reducers, self.env = pool.reducers, pool.env
        self.workers: list[Process] = []

    def start(self, most_bytes: int = 256 << 10, wrapper: Sequence[str | Path] = ()) -> "Job":
        command: Command = [*wrapper, self.worker_program, most_bytes]
        self.workers = self.cluster.start_ranks(command, self.worker_hosts, self.env)
        self.wait_for_reducers(len(self.reducers))
        return self

    def restart_reducer(self, index: int, host: int | None = None) -> None:
        place = self.reducer_hosts[index] if host is None else host
        self.reducers[index] = self.cluster.start_pool(self._server, [place], env=self.env).reducers[0]

    def wait_for_reducers(self, count: int, timeout: float = 60) -> None:
        """Until every worker has finished another step, with that many in use."""
        for worker in self.workers:
            before = latest(worker)

            def arrived(worker: Process = worker, before: Report = before) -> bool:
                return (report := latest(worker)) != before and report["reducers_in_use"] == count

            wait_until(f"{worker.name} to use {count} reducers", arrived, timeout)

    def longest_step(self, since: float = 0) -> float:
        return max(r["longest_step"] for worker in self.workers for r in reports(worker) if r["time"] > since)

    def stop(self) -> list[Report]:
        """Raises unless every rank ends well, which takes that every result was right."""
        self.workers[0].popen.send_signal(SIGUSR1)
        finish(self.workers, 60)
        return [latest(worker) for worker in self.workers]
