"""This host's own reducer: starting it, and the address by which the job's other hosts reach it."""

import fcntl
import ipaddress
import os
import resource
import socket
import struct
import subprocess
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal

from allsum._backend.rendezvous import Rendezvous
from allsum._native import host_id, prefix

Scope = Literal["none", "loopback", "network"]

_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR


@dataclass(frozen=True)
class _Reducer:
    secret: str
    port: int
    host: str = ""  # empty for the host of torch's store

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
# Each ends once its standard input has, and so outlives this process only while other ranks need it.
_started: list["subprocess.Popen[str]"] = []


def choose_scope(is_enabled: bool, ranks: int, hosts: int) -> Scope:
    """For a group's leader. Ranks of one host need a reducer only to meet, and only if there is no pool."""
    if ranks == 1 or not is_enabled:
        return "none"
    if hosts > 1 or "network" in _known:
        return "network"
    return "none" if os.environ.get("ALLSUM_SERVERS", "").strip() else "loopback"


def share_own_reducers(rendezvous: Rendezvous, scope: Scope, store: Any, is_enabled: bool) -> str:
    """Gives allsum_options.own_reducers for the group that `rendezvous` has formed."""
    if scope == "none":
        return ""
    # As NCCL does. Each communicator has two connections to every host.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    store_host = _host_of(store)
    offers = rendezvous.gather_from_hosts(lambda: _offer(scope, store_host) if is_enabled else {})
    reducers = {host: _Reducer(**offer) for host, offer in offers.items() if offer}
    if host_id() in reducers:
        _known[scope] = reducers[host_id()]

    def entry(host: str, reducer: _Reducer) -> str:
        name = "127.0.0.1" if host == host_id() else reducer.host or store_host
        return f"{reducer.secret}@{f'[{name}]' if ':' in name else name}:{reducer.port}"

    return ",".join(entry(host, reducer) for host, reducer in reducers.items())


def _offer(scope: Scope, store_host: str) -> dict[str, Any]:
    launchers = os.environ.get("ALLSUM_OWN_REDUCER_AT", "")
    known = _Reducer.parse(launchers) if f"@{host_id()}:" in launchers else _known.get(scope)
    try:
        reducer = known if known and known.is_running() else _start(scope)
    except OSError as error:
        warnings.warn(f"allsum: this host runs no reducer of its own: {error}", stacklevel=1)
        return {}
    return asdict(reducer) | {"host": _address_for_others(store_host) if scope == "network" else ""}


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
    return _Reducer.parse(report)


def _host_of(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", "") or os.environ.get("MASTER_ADDR", ""))


def _address_for_others(store_host: str) -> str:
    """That of the interface that the user has chosen, or else of the one that reaches the store."""
    for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        wanted = os.environ.get(variable, "").strip().removeprefix("=").split(",")[0]
        for name in sorted(name for _, name in socket.if_nameindex() if wanted and name.startswith(wanted)):
            with suppress(OSError), socket.socket() as probe:
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("40s", name.encode()))
                return socket.inet_ntoa(answer[20:24])
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(store_host, 9, type=socket.SOCK_DGRAM)[0]
        # Connecting a datagram socket picks its route, and sends nothing.
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            own = str(probe.getsockname()[0])
        # The store is on this host, whose name may lead to loopback here. The others know a way to it.
        return "" if ipaddress.ip_address(own).is_loopback else own
    return socket.gethostname()


def _leave_to_the_parent() -> None:
    """A forked data loader must not keep the reducer alive."""
    while _started:
        process = _started.pop()
        if process.stdin:
            process.stdin.close()


os.register_at_fork(after_in_child=_leave_to_the_parent)
