"""Child processes and reducers for tests and benchmarks."""

import atexit
import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import TypeVar

from support.paths import build

PATIENCE = 120  # seconds for anything that is sure to happen, on a busy machine too
SKIPPED = 77  # the exit status that CTest reads as a skipped test
# For tests that count bytes exactly. On a busy machine rank 0 would shrink the chunks, and what was in flight
# would be sent twice.
FIXED_CHUNKS = {"ALLSUM_CHUNK": "32K"}

Command = Sequence[str | Path | int]
Environment = Mapping[str, str]
T = TypeVar("T")


class HarnessError(Exception):
    pass


def wait_until(what: str, condition: Callable[[], T], timeout: float = PATIENCE, pause: float = 0.02) -> T:
    """Gives the first true value of `condition`. One that starts a process deserves a longer pause."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise HarnessError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
    return value


def reserve_port() -> int:
    """A port that refuses connections until a server with SO_REUSEADDR listens there.

    It stays bound while this process lives, or the kernel could give it to a test that runs beside this one.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    atexit.register(holder.close)
    return int(holder.getsockname()[1])


class Process:
    """A running command. Its output goes to files, so it never blocks on a full pipe."""

    def __init__(
        self, name: str, command: Command, env: Environment | None, log: Path, pass_fds: Sequence[int] = ()
    ) -> None:
        """`env` is added to ours."""
        self.name = name
        self._out, self._err = log.with_suffix(".out"), log.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                pass_fds=pass_fds,
                process_group=0,
            )

    def out(self) -> str:
        return self._out.read_text(errors="replace")

    def err(self) -> str:
        return self._err.read_text(errors="replace")

    def running(self) -> bool:
        return self.popen.poll() is None

    def wait(self, timeout: float = PATIENCE) -> int:
        wait_until(f"{self.name} to end", lambda: not self.running(), timeout)
        return self.popen.returncode

    def wait_for_output(self, text: str, timeout: float = PATIENCE) -> None:
        def shown() -> bool:
            return text in self.out() or text in self.err()

        wait_until(f"{self.name} to print {text!r}", lambda: shown() or not self.running(), timeout)
        if not shown():
            raise self.failure()

    def memory_mib(self) -> float:
        """The peak of its resident memory."""
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def cpu_seconds(self) -> float:
        """Of the threads that it has now, the kernel's work included."""
        threads = Path(f"/proc/{self.popen.pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    def kill(self) -> None:
        """Ends it at once, with the rest of its process group."""
        if self.running():
            os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()

    def failure(self) -> HarnessError:
        said = (self.err() or self.out()).strip()[-4000:]
        return HarnessError(f"{self.name} ended with status {self.popen.returncode}: {said}")


class Reducer(Process):
    """An allsum-server that listens once this is made. `metrics` is empty without --metrics."""

    def __init__(self, name: str, command: Command, env: Environment | None, log: Path) -> None:
        ours, theirs = os.pipe()
        with open(ours) as ready:
            with open(theirs, "w"):
                super().__init__(name, [*command, "--ready-fd", theirs], env, log, [theirs])
            line = ready.readline() if select.select([ready], [], [], PATIENCE)[0] else ""
        if not line:
            with contextlib.suppress(HarnessError):
                self.wait(5)
            self.kill()
            raise self.failure()
        self.address, _, self.metrics = line.strip().partition(" ")


@dataclass
class Pool:
    reducers: list[Reducer]
    env: dict[str, str]  # what a worker needs: ALLSUM_SERVERS, and the reducers' own variables

    @staticmethod
    def of(reducers: list[Reducer], env: Environment | None) -> "Pool":
        return Pool(reducers, {**(env or {}), "ALLSUM_SERVERS": ",".join(each.address for each in reducers)})

    def kill(self) -> None:
        for reducer in self.reducers:
            reducer.kill()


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


def _exit_on_signal(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)


class Processes(contextlib.ExitStack):
    """Starts processes, and kills them when its `with` block is left, also by SIGTERM or Ctrl-C.

    `under` is a command that the process runs under, such as `lab exec 3`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="allsum-")))
        self._count = 0
        for number in (signal.SIGTERM, signal.SIGHUP):
            self.callback(signal.signal, number, signal.signal(number, _exit_on_signal))

    def start(self, command: Command, env: Environment | None = None, under: Command = ()) -> Process:
        process = Process(Path(str(command[0])).name, [*under, *command], env, self._next_log())
        self.callback(process.kill)
        return process

    def run(self, command: Command, env: Environment | None = None, status: int = 0) -> Process:
        """Waits for the command, which must end with `status`."""
        process = self.start(command, env)
        if process.wait(3 * PATIENCE) != status:
            raise process.failure()
        return process

    def start_reducer(
        self,
        flags: Command = ("--threads", 1),
        env: Environment | None = None,
        listen: str | None = "127.0.0.1:0",
        under: Command = (),
    ) -> Reducer:
        command = [*under, build.program("allsum-server"), *(["--listen", listen] if listen else []), *flags]
        reducer = Reducer("allsum-server", command, env, self._next_log())
        self.callback(reducer.kill)
        return reducer

    def start_pool(self, count: int, env: Environment | None = None) -> Pool:
        return Pool.of([self.start_reducer(env=env) for _ in range(count)], env)

    def _next_log(self) -> Path:
        self._count += 1
        return self.folder / str(self._count)
