"""The lifetime and the failures of one communicator of liballsum or liballsum-cuda."""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p, sizeof
from typing import Any

from allsum._change import Change
from allsum._counters import WIRE_COUNTERS, Route
from allsum._errors import Error, PeerLost
from allsum._native import ChangeFields, Failure, Status, WireCounters, host_library

# Python runs signal handlers only between calls into C, so no such call lasts longer than this.
POLL_SECONDS = 0.1
_SPIN_SECONDS = 300e-6

Explain = Callable[[Error], Exception]  # gives the exception to raise for a failure


def slice_before(deadline: float) -> float:
    """How long the next wait in C may last."""
    return max(0, min(POLL_SECONDS, deadline - time.monotonic()))


class Handle:
    """Any thread may use it, even while another closes it. `with handle as pointer` keeps it open."""

    route: Route
    hosts: int  # that send data to the reducers

    def __init__(self, library: ctypes.CDLL, symbol_prefix: str, explain: Explain) -> None:
        self._library, self._prefix, self._explain = library, symbol_prefix, explain
        self._pointer = c_void_p()
        self._closed = False
        self._closing = threading.Lock()
        self._users: list[None] = []  # a count that needs no lock
        self._last_counters: dict[str, int] = {}

    def open(self, maker: str, *options: ctypes.Structure) -> None:
        """`maker` is "comm_create" or "comm_join"."""
        self._adopt(self._make(maker, self._explain, *map(byref, options)))

    def next_generation(self, maker: str, explain: Explain) -> "Handle | None":
        """`maker` is "comm_shrink", "comm_regroup" or "comm_leave". This one must still be closed."""
        if not (pointer := self._make(maker, explain, self._pointer)):
            return None
        successor = Handle(self._library, self._prefix, explain)
        successor._adopt(pointer)
        return successor

    def __enter__(self) -> c_void_p:
        self._users.append(None)
        if self._closed:
            self._users.pop()
            raise self._explain(Error("the communicator has been closed"))
        return self._pointer

    def __exit__(self, *_: object) -> None:
        self._users.pop()

    def function(self, name: str) -> Any:
        return getattr(self._library, self._prefix + name)

    def call(self, name: str, *arguments: object, explain: Explain | None = None) -> int:
        """Calls a function that gives a status, and raises if that is a failure."""
        status: int = self.function(name)(*arguments)
        if status > Status.IN_PROGRESS:
            error = self._read_failure(None)
            if status == Status.INVALID_ARGUMENT:
                raise ValueError(f"allsum: {error}")
            raise (explain or self._explain)(error)
        return status

    def wait(self, ticket: int, seconds: float) -> bool:
        """Whether the call finished in that time. Raises if it failed."""
        with self as pointer:
            return self.call("wait_for", pointer, ticket, seconds) == Status.OK

    def spin(self, ticket: int) -> None:
        """Stays awake for about a round trip, since waking up takes a large part of a small call's time."""
        test, deadline = self.function("wait_for"), time.monotonic() + _SPIN_SECONDS
        with self as pointer:
            while test(pointer, ticket, 0) == Status.IN_PROGRESS and time.monotonic() < deadline:
                os.sched_yield()

    def failure(self) -> Error | None:
        with self as pointer:
            error = self._read_failure(pointer)
        return None if error.status == "ok" else error

    def change(self) -> Change:
        fields = ChangeFields(sizeof(ChangeFields))
        with self as pointer:
            self.call("comm_change", pointer, fields, None, 0)
            gone = (c_int * fields.gone_count)()
            self.call("comm_change", pointer, fields, gone, len(gone))
        return Change(fields.generation, tuple(gone), fields.joined, fields.last_call)

    def counters(self) -> dict[str, int]:
        with self._closing:
            if not self._closed and (counters := self._read_counters()):
                self._last_counters = {name: getattr(counters, name) for name in WIRE_COUNTERS}
            return self._last_counters

    def abort(self) -> None:
        self.call_if_open("comm_abort")

    def call_if_open(self, name: str, *arguments: object) -> None:
        with self._closing:
            if not self._closed:
                self.function(name)(self._pointer, *arguments)

    def close(self) -> None:
        self.counters()
        with self._closing:
            if self._closed:
                return
            self._closed = True
        while self._users:
            time.sleep(0.001)
        self.function("comm_destroy")(self._pointer)

    def _adopt(self, pointer: c_void_p) -> None:
        self._pointer = pointer
        counters = self._read_counters()
        self.hosts = counters.hosts if counters else 1
        self.route = "reducers" if self.hosts > 1 else "local"

    def _network(self) -> Any:
        """The allsum_comm that talks to the reducers, if any does."""
        return self._pointer

    def _read_counters(self) -> WireCounters | None:
        counters, network = WireCounters(sizeof(WireCounters)), self._network()
        return (
            counters
            if network and host_library().allsum_comm_counters(network, byref(counters)) == Status.OK
            else None
        )

    def _read_failure(self, pointer: c_void_p | None) -> Error:
        """That of the communicator, or with None this thread's last."""
        failure = Failure(sizeof(Failure))
        self.function("comm_failure")(pointer, failure, None, 0)
        ranks = (c_int * failure.rank_count)()
        self.function("comm_failure")(pointer, failure, ranks, len(ranks))
        return (PeerLost if failure.status == Status.PEER_LOST else Error)(
            (failure.message or b"").decode(errors="replace"),
            host_library().allsum_status_name(failure.status).decode(),
            ranks,
            failure.reducer and failure.reducer.decode(errors="replace"),
            failure.call or None,
        )

    def _make(self, maker: str, explain: Explain, *arguments: object) -> c_void_p:
        """Calls a function that waits for other ranks and may give a communicator. It gets another thread,
        since Ctrl-C cannot interrupt a wait in the library.
        """
        made = c_void_p()
        errors: list[Exception] = []
        finished, settled, abandoned = threading.Event(), threading.Event(), threading.Event()

        def make() -> None:
            try:
                with self:
                    self.call(maker, *arguments, *[byref(made)] * (maker != "comm_leave"), explain=explain)
            except Exception as error:
                errors.append(error)
            finished.set()
            settled.wait()
            if abandoned.is_set():
                self.function("comm_abort")(made)
                self.function("comm_destroy")(made)

        try:
            threading.Thread(target=make, name="allsum-join", daemon=True).start()
            while not finished.wait(POLL_SECONDS):
                pass
        except BaseException:
            abandoned.set()
            self.abort()  # ends a change; a creation is left to run out
            raise
        finally:
            settled.set()
        if errors:
            raise errors.pop()
        return made
