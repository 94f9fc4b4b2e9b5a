"""Drives the lab from Python. docs/lab.md is the guide."""

import contextlib
import ctypes
import functools
import itertools
import os
import secrets
import shlex
import signal
import socket
import subprocess
from collections.abc import Iterable
from pathlib import Path

from support.processes import Command, Environment, HarnessError, Pool, Process, Processes, Reducer, finish

LAB = Path(__file__).resolve().with_name("lab")
REDUCER_PORT = 29600
_NEW_MOUNTS, _NEW_HOST_NAME, _BIND, _ALL_PRIVATE = 0x20000, 0x4000000, 0x1000, 0x44000


@functools.cache
def why_no_lab() -> str | None:
    if os.geteuid() != 0:
        return "the lab needs root"
    probe = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, check=False)
    return "the lab needs network namespaces, which are not allowed here" if probe.returncode else None


class Cluster:
    """Hosts 0 to hosts-1 for the length of a `with` block, which must be on the main thread.

    `mbit` 0 leaves the links unlimited. Leaving the block, also by SIGTERM or Ctrl-C, ends every process
    on the hosts and removes them.
    """

    _numbers = itertools.count()

    def __init__(self, hosts: int, mbit: int = 0, delay_us: int = 0) -> None:
        self.hosts, self.mbit, self.delay_us = hosts, mbit, delay_us
        self.name = f"{os.environ.get('LAB_NAME', 'lab')}-{os.getpid()}-{next(self._numbers)}h"

    def __enter__(self) -> "Cluster":
        with contextlib.ExitStack() as cleanup:
            self._processes = cleanup.enter_context(Processes())
            self.folder = self._processes.folder
            cleanup.callback(self._down)
            self._lab("up", self.hosts, self.mbit)
            if self.delay_us:
                self._lab("delay", self.delay_us)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def address(self, host: int) -> str:
        return f"198.18.{host // 250}.{host % 250 + 1}"  # as `lab addr` prints it

    def set_rate(self, host: int, mbit: int) -> None:
        self._lab("rate", host, mbit)

    def lose(self, share: float) -> None:
        """Drops that share of all packets at random."""
        self._lab("lose", round(share * 1e6))

    def cut(self, host: int, other: int | None = None) -> None:
        """Silently drops the host's packets, or only those to and from `other`."""
        self._lab("cut", host, *([] if other is None else [other]))

    def split(self, side: Iterable[int]) -> None:
        """Silently drops all packets between these hosts and the rest, until the first of them is mended."""
        self._lab("split", *side)

    def mend(self, host: int) -> None:
        self._lab("mend", host)

    def name_hosts(self, name: str, hosts: Iterable[int]) -> None:
        """Makes `name` stand for these, in the processes that are started after the first call."""
        lines = "".join(f"{self.address(host)} {name}\n" for host in hosts)
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + lines)

    def traffic(self, host: int) -> tuple[int, int]:
        """The bytes that the host has sent and received, headers included."""
        sent, received = self._lab("bytes", host).split()
        return int(sent), int(received)

    def enter(self, host: int) -> None:
        """Moves this process, a forked one, to the host, as `lab exec` would."""
        libc, name, names = ctypes.CDLL(None, use_errno=True), f"{self.name}{host}", self.folder / "hosts"

        def check(result: int) -> None:
            if result != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter {name}")

        with open(f"/run/netns/{name}", "rb") as namespace:
            check(libc.setns(namespace.fileno(), 0))
        check(libc.unshare(_NEW_MOUNTS | _NEW_HOST_NAME))
        socket.sethostname(name)
        if names.exists():
            check(libc.mount(None, b"/", None, _ALL_PRIVATE, None))
            check(libc.mount(bytes(names), b"/etc/hosts", None, _BIND, None))

    def start(self, host: int, command: Command, env: Environment | None = None) -> Process:
        """`env` is added to ours."""
        process = self._processes.start(command, env, under=self._on(host))
        process.name += f" on host {host}"
        return process

    def run(self, host: int, command: Command, env: Environment | None = None, timeout: float = 600) -> str:
        return finish([self.start(host, command, env)], timeout)[0]

    def start_reducer(
        self, host: int, listen: str, flags: Command = (), env: Environment | None = None
    ) -> Reducer:
        return self._processes.start_reducer(flags, env, listen, self._on(host))

    def start_pool(self, hosts: Iterable[int], flags: Command = (), env: Environment | None = None) -> Pool:
        """Returns once all listen. To restart a reducer, call this for its host with the pool's `env`."""
        env = {"ALLSUM_TOKEN": secrets.token_hex(16), **(env or {})}
        reducers = [
            self.start_reducer(host, f"{self.address(host)}:{REDUCER_PORT}", flags, env) for host in hosts
        ]
        return Pool.of(reducers, env)

    def start_ranks(
        self, command: Command, hosts: Iterable[int], env: Environment | None = None
    ) -> list[Process]:
        """One rank for each of `hosts`, with a launcher's variables and a job name of their own."""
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

    def _on(self, host: int) -> Command:
        names = self.folder / "hosts"
        with_names = [f"LAB_HOSTS={names}", "RESOLV_MULTI=on"] if names.exists() else []
        return ["env", f"LAB_NAME={self.name}", *with_names, LAB, "exec", host]

    def _lab(self, *arguments: str | int) -> str:
        words = [str(word) for word in arguments]
        env = {**os.environ, "LAB_NAME": self.name}
        result = subprocess.run([LAB, *words], env=env, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise HarnessError(f"lab {shlex.join(words)}: {result.stderr.strip()}")
        return result.stdout

    def _down(self) -> None:
        # Launchers move their children to other process groups, but none leaves its host.
        for host in range(self.hosts):
            listing = ["ip", "netns", "pids", f"{self.name}{host}"]
            for pid in subprocess.run(listing, capture_output=True, check=False).stdout.split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        self._lab("down")
