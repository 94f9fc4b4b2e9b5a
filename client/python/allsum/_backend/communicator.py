"""One communicator of liballsum or liballsum-cuda."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64, c_void_p, sizeof
from typing import Any

from allsum._backend.errors import backend_error
from allsum._backend.steps import Step
from allsum._counters import WIRE_COUNTERS
from allsum._native import Failure, Options, Status, WireCounters, host_library

# Python runs signal handlers only between calls into C, so no such call lasts longer than this.
POLL_SECONDS = 0.1

Explain = Callable[[Failure, list[int]], Exception]  # makes the exception for a failure and its ranks


class Communicator:
    """Any thread may use it, even while another closes it."""

    def __init__(self, library: ctypes.CDLL, symbol_prefix: str, explain: Explain) -> None:
        self._library, self._prefix, self._explain = library, symbol_prefix, explain
        self._handle = c_void_p()
        self._closed = False
        self._users = 0
        self._changed = threading.Condition()
        self._last_counters: dict[str, int] = {}

    def wait(self, ticket: int, seconds: float) -> bool:
        """Whether the call finished in that time. Raises if it failed."""
        with self._in_use() as handle:
            return self._call("wait_for", handle, ticket, seconds) == Status.OK

    def counters(self) -> dict[str, int]:
        with self._changed:
            if not self._closed and (counters := self._read_counters()):
                self._last_counters = {name: getattr(counters, name) for name in WIRE_COUNTERS}
            return self._last_counters

    def uses_reducers(self) -> bool:
        with self._in_use():
            counters = self._read_counters()
        return counters is not None and counters.hosts > 1

    def abort(self) -> None:
        self._call_if_open("comm_abort")

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self.counters()
            self._closed = True
            self._changed.wait_for(lambda: self._users == 0)
        self._function("comm_destroy")(self._handle)

    def _network(self) -> Any:
        """The allsum_comm that talks to the reducers, if any does."""
        return self._handle

    def _read_counters(self) -> WireCounters | None:
        counters, network = WireCounters(sizeof(WireCounters)), self._network()
        return (
            counters
            if network and host_library().allsum_comm_counters(network, byref(counters)) == Status.OK
            else None
        )

    def _create(self, *options: ctypes.Structure) -> None:
        """Joins on another thread, since Ctrl-C cannot interrupt the library's wait for the other ranks."""
        errors: list[Exception] = []
        abandoned, joined = threading.Event(), threading.Event()

        def join() -> None:
            try:
                self._call("comm_create", *map(byref, options), byref(self._handle))
            except Exception as error:
                errors.append(error)
            joined.set()
            if not errors and abandoned.is_set():
                self.abort()
                self.close()

        threading.Thread(target=join, name="allsum-join", daemon=True).start()
        try:
            while not joined.wait(POLL_SECONDS):
                pass
        except BaseException:
            abandoned.set()
            raise
        if errors:
            raise errors[0]

    def _function(self, name: str) -> Any:
        return getattr(self._library, self._prefix + name)

    def _call(self, name: str, *arguments: object) -> int:
        status: int = self._function(name)(*arguments)
        if status > Status.IN_PROGRESS:
            failure = Failure(sizeof(Failure))
            self._function("comm_failure")(None, failure, None, 0)
            ranks = (c_int * failure.rank_count)()
            self._function("comm_failure")(None, failure, ranks, len(ranks))
            raise self._explain(failure, list(ranks))
        return status

    def _call_if_open(self, name: str, *arguments: object) -> None:
        with self._changed:
            if not self._closed:
                self._function(name)(self._handle, *arguments)

    @contextmanager
    def _in_use(self) -> Iterator[c_void_p]:
        with self._changed:
            if self._closed:
                raise backend_error("the process group has been destroyed")
            self._users += 1
        try:
            yield self._handle
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()


class HostCommunicator(Communicator):
    def __init__(self, options: Options, explain: Explain) -> None:
        super().__init__(host_library(), "allsum_", explain)
        self._create(options)

    def post(self, step: Step) -> int:
        return self._post(f"i{step.kind}", *step.arguments())

    def post_barrier(self) -> int:
        return self._post("ibarrier")

    def _post(self, name: str, *arguments: object) -> int:
        ticket = c_uint64()
        with self._in_use() as handle:
            self._call(name, handle, *arguments, byref(ticket))
        return ticket.value
