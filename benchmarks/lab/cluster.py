"""Drives the lab from Python. docs/lab.md is the guide."""

import contextlib
import itertools
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

LAB = Path(__file__).resolve().with_name("lab")
REDUCER_PORT = 29600
SKIPPED = 77  # the exit status that CTest reads as a skipped test

Command = Sequence[str | Path | int]
Environment = Mapping[str, str]


class LabError(Exception):
    pass


def require_lab() -> None:
    """Says why and exits with SKIPPED where the lab cannot run."""
    if os.geteuid() != 0:
        print("skipped: the lab needs root", file=sys.stderr)
        sys.exit(SKIPPED)
    probe = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, check=False)
    if probe.returncode != 0:
        print("skipped: the lab needs network namespaces, which are not allowed here", file=sys.stderr)
        sys.exit(SKIPPED)


def wait_until(what: str, condition: Callable[[], bool], timeout: float = 60) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout:g} s for {what}")
        time.sleep(0.02)


class Process:
    """A command on a host. Its output goes to files, so it never blocks on a full pipe."""

    def __init__(self, name: str, command: Sequence[str], env: Environment, log: Path) -> None:
        self.name = name
        self._out, self._err = log.with_suffix(".out"), log.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.popen = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err, process_group=0
            )

    def out(self) -> str:
        return self._out.read_text(errors="replace")

    def err(self) -> str:
        return self._err.read_text(errors="replace")

    def running(self) -> bool:
        return self.popen.poll() is None

    def wait(self, timeout: float = 600) -> int:
        wait_until(f"{self.name} to end", lambda: not self.running(), timeout)
        return self.popen.returncode

    def wait_for_output(self, text: str, timeout: float = 60) -> None:
        def shown() -> bool:
            return text in self.out() or text in self.err()

        wait_until(f"{self.name} to print {text!r}", lambda: shown() or not self.running(), timeout)
        if not shown():
            raise self.failure()

    def memory_mib(self, field: str = "VmHWM") -> float:
        """A line of /proc/PID/status: the peak of its resident memory, unless another is named."""
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024

    def kill(self) -> None:
        """Ends it at once, with the rest of its process group."""
        if self.running():
            os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()

    def failure(self) -> LabError:
        said = (self.err() or self.out()).strip()[-4000:]
        return LabError(f"{self.name} ended with status {self.popen.returncode}: {said}")


def finish(processes: Sequence[Process], timeout: float = 600) -> list[str]:
    """Waits for all and gives their standard output. Raises as soon as one fails."""

    def done() -> bool:
        statuses = [process.popen.poll() for process in processes]
        for process, status in zip(processes, statuses, strict=True):
            if status:
                raise process.failure()
        return None not in statuses

    wait_until(f"{processes[0].name} and its peers to end", done, timeout)
    return [process.out() for process in processes]


@dataclass
class Pool:
    reducers: list[Process]
    env: dict[str, str]  # what a worker needs: ALLSUM_SERVERS and ALLSUM_TOKEN

    def kill(self) -> None:
        for reducer in self.reducers:
            reducer.kill()


def exit_on_signal(number: int, _frame: FrameType | None) -> None:
    """A handler under which `finally` and `with` still clean up."""
    sys.exit(128 + number)


class Cluster:
    """Hosts 0 to hosts-1 for the length of a `with` block, which must be on the main thread.

    `mbit` 0 leaves the links unlimited. Leaving the block, also by SIGTERM or Ctrl-C, ends every process
    on the hosts and removes them.
    """

    _numbers = itertools.count()

    def __init__(self, hosts: int, mbit: int = 0, delay_us: int = 0) -> None:
        self.hosts, self.mbit, self.delay_us = hosts, mbit, delay_us
        self.name = f"{os.environ.get('LAB_NAME', 'lab')}-{os.getpid()}-{next(self._numbers)}h"
        self._processes: list[Process] = []

    def __enter__(self) -> "Cluster":
        with contextlib.ExitStack() as cleanup:
            for number in (signal.SIGTERM, signal.SIGHUP):
                cleanup.callback(signal.signal, number, signal.signal(number, exit_on_signal))
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="allsum-lab-")))
            cleanup.callback(self._down)
            self._lab("up", self.hosts, self.mbit)
            if self.delay_us:
                self._lab("delay", self.delay_us)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def address(self, host: int) -> str:
        return self._lab("addr", host).strip()

    def set_rate(self, host: int, mbit: int) -> None:
        self._lab("rate", host, mbit)

    def cut(self, host: int, other: int | None = None) -> None:
        """Silently drops the host's packets, or only those to and from `other`."""
        self._lab("cut", host, *([] if other is None else [other]))

    def mend(self, host: int) -> None:
        self._lab("mend", host)

    def traffic(self, host: int) -> tuple[int, int]:
        """The bytes that the host has sent and received, headers included."""
        sent, received = self._lab("bytes", host).split()
        return int(sent), int(received)

    def start(self, host: int, command: Command, env: Environment | None = None) -> Process:
        """`env` is added to ours."""
        words = [str(word) for word in command]
        process = Process(
            f"{Path(words[0]).name} on host {host}",
            [str(LAB), "exec", str(host), *words],
            {**os.environ, "LAB_NAME": self.name, **(env or {})},
            self.folder / str(len(self._processes)),
        )
        self._processes.append(process)
        return process

    def run(self, host: int, command: Command, env: Environment | None = None, timeout: float = 600) -> str:
        return finish([self.start(host, command, env)], timeout)[0]

    def start_pool(
        self, server: Path, hosts: Iterable[int], flags: Command = (), env: Environment | None = None
    ) -> Pool:
        """Returns once all listen. To restart a reducer, call this for its host with the pool's `env`."""
        variables = {"ALLSUM_TOKEN": secrets.token_hex(16), **(env or {})}
        addresses = {host: f"{self.address(host)}:{REDUCER_PORT}" for host in hosts}
        reducers = [
            self.start(host, [server, "--listen", address, *flags], variables)
            for host, address in addresses.items()
        ]
        for reducer in reducers:
            reducer.wait_for_output("listening on ")
        return Pool(reducers, {"ALLSUM_SERVERS": ",".join(addresses.values()), **variables})

    def start_ranks(
        self, command: Command, hosts: Iterable[int], env: Environment | None = None
    ) -> list[Process]:
        """One rank on each host, with a launcher's variables and a job name of their own."""
        places = list(hosts)
        job = {
            "WORLD_SIZE": str(len(places)),
            "LOCAL_RANK": "0",
            "MASTER_ADDR": self.address(places[0]),
            "MASTER_PORT": "29500",
            "ALLSUM_JOB": f"lab-{secrets.token_hex(4)}",
            **(env or {}),
        }
        return [self.start(host, command, {**job, "RANK": str(rank)}) for rank, host in enumerate(places)]

    def _lab(self, *arguments: str | int) -> str:
        words = [str(word) for word in arguments]
        env = {**os.environ, "LAB_NAME": self.name}
        result = subprocess.run([LAB, *words], env=env, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise LabError(f"lab {shlex.join(words)}: {result.stderr.strip()}")
        return result.stdout

    def _down(self) -> None:
        for process in self._processes:
            process.kill()
        # Launchers move their children to other process groups, but none leaves its host.
        for host in range(self.hosts):
            listing = ["ip", "netns", "pids", f"{self.name}{host}"]
            for pid in subprocess.run(listing, capture_output=True, check=False).stdout.split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        self._lab("down")
