"""The collectives on host memory, without torch. docs/python.md is the guide."""

import atexit
import operator
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from ctypes import byref, c_int, c_uint64, pointer, sizeof
from typing import TYPE_CHECKING, Any, Literal

from allsum._buffers import DtypeName, Memory, memory_of
from allsum._call import Call
from allsum._change import Change
from allsum._counters import Counters, CounterSet, process_counters
from allsum._elements import copied_element, reduced_element
from allsum._errors import Error
from allsum._handle import Handle
from allsum._native import COLLECTIVES, OPS, Options, host_library, op_on_wire

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

Op = Literal["sum", "prod", "max", "min", "avg"]
Wire = Literal["exact", "bf16", "fp16", "int8"]
_SMALL_COUNT = 1024  # elements, for which a call takes little more than a round trip
_COUNTED_AS = {"allreduce": "all_reduce", "allgather": "all_gather"}


class Communicator:
    """One rank of a job. All ranks make the same calls in the same order.

    Making one waits for every rank. Its arguments are those of allsum_options in allsum.h, with times in
    seconds, and one that is left out comes from the environment. The end of a `with` block or of the program
    closes it, after an abort if an exception caused that.

    A collective blocks unless `async_op` is set, and writes to `data` unless it is given `out`, which must
    have the same type. Shapes do not matter. Waiting releases the GIL, and Ctrl-C ends it.

    A reduction takes integers of 8, 32 and 64 bits and floats of 16, 32 and 64, bools but for an average, and
    complex numbers for a sum or an average. For a type that NumPy lacks, pass the bits in any array, with
    `dtype` "bfloat16", "float8_e4m3fn" or "float8_e5m2". A reduction's own `wire` holds whatever its size,
    and must be the same on all ranks.

    `shrink` and `regroup` change it in place, `rank` and `world_size` too. Calls are then numbered from 1
    again, while earlier ones keep their outcomes. Meanwhile other threads may only `exclude` and `abort`.
    """

    rank: int
    world_size: int
    change: Change  # how this generation came about
    _parent_counters = process_counters

    def __init__(
        self,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        servers: str | None = None,
        job: str | None = None,
        token: str | None = None,
        wire: Wire | None = None,
        timeout: float | None = None,
        own_reducers: str | None = None,
        host_silence: float | None = None,
    ) -> None:
        options = make_options(
            rank,
            world_size,
            timeout,
            host_silence,
            servers=servers,
            job=job,
            token=token,
            wire=wire,
            own_reducers=own_reducers,
        )
        self._connect("comm_create", options)

    @classmethod
    def join(
        cls,
        *,
        servers: str | None = None,
        job: str | None = None,
        token: str | None = None,
        wire: Wire | None = None,
        timeout: float | None = None,
        own_reducers: str | None = None,
        host_silence: float | None = None,
        join_timeout: float | None = None,
        party: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> "Self":
        """Joins a running job at its next `regroup`, waiting for up to `join_timeout` or else `timeout`.

        Processes with the same `party` are taken in together; `rank` and `world_size` are their places in it.
        """
        options = make_options(
            rank,
            world_size,
            timeout,
            host_silence,
            join_timeout,
            servers=servers,
            job=job,
            token=token,
            wire=wire,
            own_reducers=own_reducers,
            party=party,
        )
        communicator = cls.__new__(cls)
        communicator._connect("comm_join", options)
        return communicator

    def all_reduce(
        self,
        data: "Buffer",
        *,
        out: "Buffer | None" = None,
        op: Op = "sum",
        dtype: DtypeName | None = None,
        wire: Wire | None = None,
        async_op: bool = False,
    ) -> Call:
        """Every rank gets the reduction of all ranks' `data`."""
        return self._run("allreduce", *_read(data, out, dtype), async_op, op, wire=wire)

    def reduce_scatter(
        self,
        data: "Buffer",
        *,
        out: "Buffer",
        op: Op = "sum",
        dtype: DtypeName | None = None,
        wire: Wire | None = None,
        async_op: bool = False,
    ) -> Call:
        """Rank r gets the reduction of the r-th of world_size equal parts of `data`."""
        return self._run("reduce_scatter", *_read(data, out, dtype), async_op, op, wire=wire)

    def all_gather(self, data: "Buffer", *, out: "Buffer", async_op: bool = False) -> Call:
        """`out` gets all ranks' `data`, in rank order."""
        return self._run("allgather", *_read(data, out), async_op)

    def broadcast(self, data: "Buffer", *, root: int, async_op: bool = False) -> Call:
        """Every rank gets the root's `data`."""
        memory = memory_of(data, "data", is_written=root != self.rank)
        return self._run("broadcast", memory, memory, async_op, root=root)

    def reduce(
        self,
        data: "Buffer",
        *,
        root: int,
        out: "Buffer | None" = None,
        op: Op = "sum",
        dtype: DtypeName | None = None,
        wire: Wire | None = None,
        async_op: bool = False,
    ) -> Call:
        """The root gets the reduction of all ranks' `data`. No other rank writes anything."""
        if root == self.rank:
            return self._run("reduce", *_read(data, out, dtype), async_op, op, root, wire)
        memory = memory_of(data, "data", is_written=False, dtype=dtype)
        return self._run("reduce", memory, memory._replace(address=None), async_op, op, root, wire)

    def barrier(self, *, async_op: bool = False) -> Call:
        """Ends once every rank has made it, and after this rank's earlier calls."""
        return self._count_and_wait(self._post("barrier"), "barrier", 0, async_op)

    def shrink(self) -> Change:
        """For every survivor after PeerLost: goes on with the ranks that are left, in their old order."""
        self._change_with("comm_shrink")
        return self.change

    def regroup(self) -> Change | None:
        """For every rank, between the same two calls: takes in those that wait in `join`, and drops those
        that call `leave` here or are lost. Gives None if nothing changes.
        """
        return self.change if self._change_with("comm_regroup") else None

    def leave(self) -> None:
        """In place of `regroup`, for a rank that is to go with no call failing. It closes this too."""
        self._change_with("comm_leave")
        self.close()

    def exclude(self, ranks: Iterable[int]) -> None:
        """Has all ranks treat these as lost, at once. They must not go on by themselves."""
        excluded = [operator.index(rank) for rank in ranks]
        for rank in excluded:
            if not 0 <= rank < self.world_size:  # ctypes would cut a large number short
                raise ValueError(f"allsum: cannot exclude {rank}: the job has {self.world_size} ranks")
        # Without the lock, which another thread may hold while it waits for these ranks to regroup.
        with (handle := self._handle) as pointer:
            handle.call("comm_exclude", pointer, (c_int * len(excluded))(*excluded), len(excluded))

    def counters(self) -> Counters:
        return self._counter_set.read()

    def abort(self) -> None:
        """Fails every unfinished call, here and on the other ranks. It must still be closed."""
        self._is_aborted = True
        self._handle.abort()

    def close(self) -> None:
        """Lets calls in flight finish, and leaves the job."""
        try:
            with suppress(RuntimeError):  # whoever waits for that call gets the error
                for call in list(self._in_flight)[-1:]:
                    call.wait()
        except BaseException:
            self.abort()
            raise
        finally:
            with self._posting:
                self._forget_ended()  # each call stores its outcome before the handle is freed
                self._handle.close()
            _open.discard(self)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.abort()
        self.close()

    def _connect(self, maker: str, options: Options) -> None:
        handle = Handle(host_library(), "allsum_", self._explain)
        handle.open(maker, options)
        self._start(handle)

    def _start(self, handle: Handle) -> None:
        self._counter_set = CounterSet(self._parent_counters)
        self._posting = threading.Lock()
        self._in_flight: deque[Call] = deque()
        self._is_aborted = False
        self._use(handle)
        _open.add(self)

    def _use(self, handle: Handle) -> None:
        self._handle = handle
        with handle as pointer:
            self.rank = handle.function("comm_rank")(pointer)
            self.world_size = handle.function("comm_world_size")(pointer)
        self.change = handle.change()
        self._counter_set.add_wire(handle.counters)
        if self._is_aborted:  # by another thread, as the last generation was ending
            handle.abort()

    def _change_with(self, maker: str) -> bool:
        """Whether there is a new generation."""
        with self._posting:
            last = self._handle
            if (successor := last.next_generation(maker, self._explain)) is None:
                return False
            self._use(successor)
            self._forget_ended()  # each call stores its outcome before its handle is freed
            last.close()
        return True

    def _explain(self, error: Error) -> Exception:
        error.args = (f"allsum: {error}",)
        return error

    def _post(self, kind: str, *arguments: Any, buffers: object = None) -> Call:
        """`arguments` are those of allsum_i<kind>. `buffers` is kept alive until the call has ended."""
        ticket = c_uint64()
        with self._posting, self._handle as pointer:
            self._forget_ended()
            # Listed before it is posted, so that Ctrl-C cannot part a posted call from its buffers.
            call = Call(self._handle, buffers, is_small=not arguments or arguments[2] <= _SMALL_COUNT)
            self._in_flight.append(call)
            try:
                self._handle.call("i" + kind, pointer, *arguments, byref(ticket))
            finally:
                call._ticket = ticket.value
                if not ticket.value:
                    self._in_flight.pop()
        return call

    def _forget_ended(self) -> None:
        while self._in_flight and self._in_flight[0]._has_ended():
            self._in_flight.popleft()

    def _run(
        self,
        kind: str,
        source: Memory,
        target: Memory,
        async_op: bool,
        op: str = "sum",
        root: int = 0,
        wire: Wire | None = None,
    ) -> Call:
        if op not in OPS:
            raise ValueError(f"allsum: op is {op!r}; expected one of {', '.join(OPS)}")
        if not 0 <= (root := operator.index(root)) < self.world_size:
            raise ValueError(f"allsum: root {root} is not one of the job's {self.world_size} ranks")
        if source.dtype != target.dtype:
            raise TypeError(f"allsum: data has {source.dtype}, but out has {target.dtype}")
        reduces = "op" in COLLECTIVES[kind]
        element = reduced_element(source.dtype, op) if reduces else copied_element(source.dtype)
        if element is None:
            raise TypeError(f"allsum: the reducers have no {op} of {source.dtype}")
        if any((memory.address or 0) % element.size for memory in (source, target) if memory.view.nbytes):
            raise ValueError(f"allsum: a buffer of {source.dtype} must be aligned to {element.size} bytes")
        given, wanted = source.view.nbytes, target.view.nbytes
        parts = {"reduce_scatter": (self.world_size, 1), "allgather": (1, self.world_size)}.get(kind, (1, 1))
        if given * parts[1] != wanted * parts[0]:
            raise ValueError(
                f"allsum: data has {given} bytes and out has {wanted}, "
                f"but among {self.world_size} ranks this call needs them to be as {parts[0]} to {parts[1]}"
            )
        named = {"dtype": element.dtype, "op": op_on_wire(element.op, wire), "root": root}
        count = min(given, wanted) // element.size
        arguments = [source.address, target.address, count, *(named[name] for name in COLLECTIVES[kind])]
        call = self._post(kind, *arguments, buffers=(source, target))
        return self._count_and_wait(call, _COUNTED_AS.get(kind, kind), max(given, wanted), async_op)

    def _count_and_wait(self, call: Call, collective: str, size: int, async_op: bool) -> Call:
        self._counter_set.add(self._handle.route, collective, size)
        if not async_op:
            call.wait()
        return call


def _read(data: "Buffer", out: "Buffer | None", dtype: str | None = None) -> tuple[Memory, Memory]:
    source = memory_of(data, "data", is_written=out is None, dtype=dtype)
    return source, source if out is None else memory_of(out, "out", is_written=True, dtype=dtype)


def make_options(
    rank: int | None,
    world_size: int | None,
    timeout: float | None,
    host_silence: float | None = None,
    join_timeout: float | None = None,
    global_rank: int | None = None,
    **texts: str | None,
) -> Options:
    # To the library, -1 and 0 mean "from the environment", and ctypes would cut a large number short.
    for name, number, least in (("rank", rank, 0), ("world_size", world_size, 1)):
        if number is not None and not least <= number < 2**31:
            raise ValueError(f"allsum: {name} is {number}; expected a number from {least}")
    limits = {"timeout": timeout, "host_silence": host_silence, "join_timeout": join_timeout}
    for name, seconds in limits.items():
        if seconds is not None and not seconds > 0:
            raise ValueError(f"allsum: {name} is {seconds}; expected a positive number of seconds")
    return Options(
        sizeof(Options),
        -1 if rank is None else rank,
        world_size or 0,
        global_rank=None if global_rank is None else pointer(c_int(global_rank)),
        **{f"{name}_seconds": seconds or 0 for name, seconds in limits.items()},
        **{name: str.encode(text) for name, text in texts.items() if text is not None},
    )


_open: set[Communicator] = set()


@atexit.register
def _close_all() -> None:
    """Closes every communicator before the interpreter frees buffers that the library may be writing to."""
    for communicator in list(_open):
        if hasattr(sys, "last_value"):  # an exception ended the program
            communicator.abort()
        communicator.close()


os.register_at_fork(after_in_child=_open.clear)
