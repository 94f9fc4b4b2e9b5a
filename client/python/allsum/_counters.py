"""Counts of calls and bytes, by route and collective."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Route = Literal["reducers", "local", "fallback"]
WIRE_COUNTERS = ("bytes_sent", "bytes_received", "zero_bytes_skipped", "failovers")  # in C's order


class Traffic(NamedTuple):
    calls: int = 0
    bytes: int = 0  # of each call's input or output, whichever is larger


@dataclass(frozen=True)
class Counters:
    """The three routes are keyed by collective, such as "all_reduce"."""

    reducers: dict[str, Traffic]
    local: dict[str, Traffic]  # groups within one host need no network
    fallback: dict[str, Traffic]  # given to Gloo or NCCL
    bytes_sent: int  # payload as it crossed the wire to the reducers
    bytes_received: int
    zero_bytes_skipped: int
    failovers: int

    def __str__(self) -> str:
        def listed(route: dict[str, Traffic]) -> str:
            return ", ".join(f"{name} {t.calls} x, {t.bytes} B" for name, t in route.items()) or "nothing"

        return (
            f"reducers: {listed(self.reducers)}; local: {listed(self.local)}; "
            f"fallback: {listed(self.fallback)}; "
            f"{self.bytes_sent} B sent, {self.bytes_received} B received, {self.failovers} failovers"
        )


class CounterSet:
    """One group's counts, which are also added to the process's. Any thread may use it."""

    def __init__(self, parent: "CounterSet | None" = None) -> None:
        self._parent = parent
        self._lock = threading.Lock()
        self._routes: dict[Route, dict[str, tuple[int, int]]] = {"reducers": {}, "local": {}, "fallback": {}}
        self._wires: list[Callable[[], Mapping[str, int]]] = []

    def add(self, route: Route, collective: str, size: int) -> None:
        with self._lock:
            calls, total = self._routes[route].get(collective, (0, 0))
            self._routes[route][collective] = calls + 1, total + size
        if self._parent:
            self._parent.add(route, collective, size)

    def add_wire(self, read: Callable[[], Mapping[str, int]]) -> None:
        self._wires.append(read)
        if self._parent:
            self._parent.add_wire(read)

    def read(self) -> Counters:
        wire: Counter[str] = Counter()
        for read in list(self._wires):
            wire.update(read())
        with self._lock:
            reducers, local, fallback = (
                {name: Traffic(*counts) for name, counts in route.items()} for route in self._routes.values()
            )
        return Counters(reducers, local, fallback, **{name: wire[name] for name in WIRE_COUNTERS})


process_counters = CounterSet()
