"""Calls in flight, and the order between those that share memory."""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from copy import copy
from typing import Any

from torch.distributed import DistBackendError

from allsum._backend.errors import backend_error
from allsum._backend.steps import Steps
from allsum._backend.tensors import Span, copy_all
from allsum._call import Call
from allsum._handle import slice_before


class PostedCall:
    """A call that has been posted. The base class is one that finished at once. Any thread may use it."""

    stream: Any = None  # the CUDA stream that it runs on
    abandoned = False  # a wait for it timed out or was interrupted, so closing the group does not wait

    def poll(self, seconds: float = 0) -> bool:
        """Whether the result is in the caller's tensors within `seconds`. Raises if the call failed."""
        return True

    def has_ended(self) -> bool:
        try:
            return self.poll()
        except Exception:
            return True

    def wait(self, deadline: float = math.inf) -> bool:
        finished = False
        try:
            while not (finished := self.poll(slice_before(deadline))):
                if time.monotonic() >= deadline:
                    break
        finally:
            self.abandoned = not finished
        return finished

    def order(self) -> None:
        """Orders the caller's next work after this call: by blocking, or on a GPU by a stream wait."""
        self.wait()

    def has_outcome(self, seconds: float) -> bool:
        """Like poll, but true once the call cannot fail. It never calls CUDA, which a capture forbids."""
        return self.poll(seconds)

    def source_rank(self) -> int:
        raise backend_error("only a receive has a source rank")


def cause_of(error: Exception, marker: PostedCall | None) -> Exception:
    """Prefers the marker's error. A peer may have aborted over a mismatch that only the marker reports."""
    try:
        if marker:
            marker.wait(time.monotonic() + 1)
    except DistBackendError as cause:
        error = cause
    return copy(error)


class HostCall(PostedCall):
    """The last of a torch call's steps in liballsum, and the copies that follow it."""

    def __init__(self, call: Call, steps: Steps | None = None, marker: PostedCall | None = None) -> None:
        self._call, self._steps, self._marker = call, steps, marker
        self._lock = threading.Lock()
        self._finished = False
        self._failure: Exception | None = None

    def poll(self, seconds: float = 0) -> bool:
        if not self._finished:
            try:
                if not self._call._poll(seconds):
                    if self._marker:
                        self._marker.has_ended()  # if the ranks disagree, this ends the whole group
                    return False
                self._finish(None)
            except DistBackendError as error:
                self._finish(cause_of(error, self._marker))
        if self._failure:
            raise copy(self._failure)
        return True

    def _finish(self, failure: Exception | None) -> None:
        with self._lock:
            if self._finished:
                return
            if self._steps and not failure:
                try:
                    copy_all(self._steps.copies)
                except RuntimeError as error:
                    failure = backend_error(f"cannot write the result: {error}")
            self._steps, self._failure, self._finished = None, failure, True


class InFlight:
    """The unfinished calls and the memory that each uses, so that a conflicting call can wait for them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: deque[tuple[PostedCall, set[int]]] = deque()
        # Keyed by storage, so that thousands of calls on separate tensors are not compared with each other.
        self._accesses: dict[int, dict[PostedCall, list[tuple[Span, bool]]]] = {}

    def add(self, call: PostedCall, reads: Sequence[Span] = (), writes: Sequence[Span] = ()) -> None:
        with self._lock:
            self._calls.append((call, {span.storage for span in (*reads, *writes)}))
            for spans, written in ((reads, False), (writes, True)):
                for span in spans:
                    self._accesses.setdefault(span.storage, {}).setdefault(call, []).append((span, written))

    def conflicts(self, reads: Sequence[Span], writes: Sequence[Span]) -> list[PostedCall]:
        with self._lock:
            self._forget_ended()
            if not self._calls:
                return []
            found = {
                call: None
                for spans, writing in ((reads, False), (writes, True))
                for span in spans
                for call, accesses in self._accesses.get(span.storage, {}).items()
                if any((written or writing) and span.overlaps(accessed) for accessed, written in accesses)
            }
        return list(found)

    def calls(self) -> list[PostedCall]:
        with self._lock:
            self._forget_ended()
            return [call for call, _ in self._calls]

    def _forget_ended(self) -> None:
        while self._calls and self._calls[0][0].has_ended():
            call, storages = self._calls.popleft()
            for storage in storages:
                del self._accesses[storage][call]
                if not self._accesses[storage]:
                    del self._accesses[storage]
