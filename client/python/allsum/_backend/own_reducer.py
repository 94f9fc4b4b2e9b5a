"""This host's own reducer, and the list of all hosts'."""

import os
import resource
import socket
import subprocess
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal

from allsum._native import host_id, prefix

Scope = Literal["none", "loopback", "network"]


@dataclass(frozen=True)
class _Reducer:
    secret: str
    port: int

    @staticmethod
    def parse(text: str) -> "_Reducer":
        secret, _, address = text.partition("@")
        return _Reducer(secret, int(address.rpartition(":")[2]))

    def is_running(self) -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), timeout=1):
            return True
        return False


# This host's, whichever rank started them. A job's later groups use the same.
_known: dict[Scope, _Reducer] = {}
_own: dict[Scope, _Reducer] = {}  # those that this process started
# Each ends once its standard input has, and so outlives this process only while other ranks need it.
_started: list["subprocess.Popen[str]"] = []


def choose_scope(is_enabled: bool, ranks: int, hosts: int) -> Scope:
    """For a group's leader. Ranks of one host need a reducer only to meet, and only if there is no pool."""
    if ranks == 1 or not is_enabled:
        return "none"
    if hosts > 1 or "network" in _known:
        return "network"
    return "none" if os.environ.get("ALLSUM_SERVERS", "").strip() else "loopback"


def offer(scope: Scope) -> dict[str, Any]:
    """For the group's first rank on this host. Starts the reducer if need be, and describes it."""
    launchers = os.environ.get("ALLSUM_OWN_REDUCER_AT", "")
    known = _Reducer.parse(launchers) if f"@{host_id()}:" in launchers else _known.get(scope)
    try:
        return asdict(known if known and known.is_running() else _start(scope))
    except OSError as error:
        warnings.warn(f"allsum: this host runs no reducer of its own: {error}", stacklevel=1)
        return {}


def list_offers(scope: Scope, offers: Mapping[str, dict[str, Any]], names: Mapping[str, str]) -> str:
    """Gives allsum_options.own_reducers, from each host's offer and the name by which this one reaches it."""
    reducers = {host: _Reducer(**offer) for host, offer in offers.items() if offer}
    if host_id() in reducers:
        _known[scope] = reducers[host_id()]

    def entry(host: str, reducer: _Reducer) -> str:
        name = "127.0.0.1" if host == host_id() else names[host]
        return f"{reducer.secret}@{f'[{name}]' if ':' in name else name}:{reducer.port}"

    return ",".join(entry(host, reducer) for host, reducer in reducers.items())


def forget_others() -> None:
    """For a group that follows a loss: a dead rank's reducer may still answer, but ends with its last job."""
    _known.clear()
    _known.update(_own)


def raise_limit_on_files() -> None:
    """As NCCL does. Each communicator has two connections to every host."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _start(scope: Scope) -> _Reducer:
    command = [str(prefix() / "bin" / "allsum-server"), "--own", "--while-stdin-open", "--ready-fd", "1"]
    command += ["--log-level", "error", *(["--listen", "127.0.0.1:0"] if scope == "loopback" else [])]
    # In a session of its own, so that it goes on serving a job that saves its state on Ctrl-C.
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    )
    assert process.stdout and process.stderr
    report = process.stdout.readline().strip()
    if not report:
        raise OSError(process.communicate()[1].strip())
    process.stdout.close()
    process.stderr.close()
    _started.append(process)
    _own[scope] = _Reducer.parse(report)
    return _own[scope]


def _leave_to_the_parent() -> None:
    """A forked data loader must not keep the reducer alive."""
    _own.clear()
    while _started:
        process = _started.pop()
        if process.stdin:
            process.stdin.close()


os.register_at_fork(after_in_child=_leave_to_the_parent)
