"""The addresses by which a job's hosts reach each other. A host's own name may lead to loopback."""

import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR


def host_of(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", "") or os.environ.get("MASTER_ADDR", ""))


def name_for_others(store_host: str) -> str:
    """The address of the interface that the user has chosen, or else of the one that reaches the store. It is
    empty on the store's own host, to which the others know a way.
    """
    address = _chosen("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
    if address is None and (address := _towards(store_host)) and _is_loopback(address):
        return ""
    return address or socket.gethostname()


def address_for_gloo(other_hosts: Iterable[str]) -> str:
    """That of the interface that the user has chosen, or else of the one that reaches the other hosts."""
    others = list(other_hosts)
    if not others:
        return "127.0.0.1"
    routes = (address for address in map(_towards, others) if address and not _is_loopback(address))
    return _chosen("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") or next(routes, "127.0.0.1")


def _chosen(*variables: str) -> str | None:
    for variable in variables:
        wanted = os.environ.get(variable, "").strip().removeprefix("=").split(",")[0]
        for name in sorted(name for _, name in socket.if_nameindex() if wanted and name.startswith(wanted)):
            with suppress(OSError), socket.socket() as probe:
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("40s", name.encode()))
                return socket.inet_ntoa(answer[20:24])
    return None


def _towards(host: str) -> str | None:
    with suppress(OSError, UnicodeError):
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        # Connecting a datagram socket picks its route, and sends nothing.
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
