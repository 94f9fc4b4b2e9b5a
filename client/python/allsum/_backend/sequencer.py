"""Starts a group's calls on CPU tensors in the order made, without blocking the caller."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field

from allsum._backend.calls import PostedCall
from allsum._backend.tasks import TaskQueue

Start = Callable[[], PostedCall]


@dataclass
class Turn:
    """The time in which a future's callbacks run. `queue` starts no other task until it is over."""

    queue: TaskQueue
    is_over: threading.Event = field(default_factory=threading.Event)
    waits: int = 0  # for calls, by the callbacks, at this moment


class _ThisThread(threading.local):
    turn: Turn | None = None


this_thread = _ThisThread()


class DeferredCall(PostedCall):
    """A call that `queue` starts, once the calls in `after` have finished."""

    def __init__(
        self,
        queue: TaskQueue,
        start: Start,
        after: Sequence[PostedCall],
        check: Callable[[], None] = lambda: None,  # raises if the call can never start
    ) -> None:
        self._queue, self._check = queue, check
        self._started = threading.Event()
        self._call: PostedCall | Exception = PostedCall()

        def run() -> None:
            try:
                for call in after:
                    call.wait()
                self._call = start()
            except Exception as error:
                self._call = copy(error)
            self._started.set()

        queue.submit(run)

    def has_started(self) -> bool:
        return self._started.is_set()

    def poll(self, seconds: float = 0) -> bool:
        return self._wait_for_start(seconds) and self._started_call().poll(seconds)

    def wait(self, deadline: float = math.inf) -> bool:
        self.abandoned = True
        while not self._wait_for_start(self._slice_before(deadline)):
            if time.monotonic() >= deadline:
                return False
        self.abandoned = not self._started_call().wait(deadline)
        return not self.abandoned

    def source_rank(self) -> int:
        return self._started_call().source_rank()

    def _wait_for_start(self, seconds: float) -> bool:
        if self._started.is_set():
            return True
        if seconds > 0 and (turn := this_thread.turn) and turn.queue is self._queue:
            turn.is_over.set()  # the callback would wait for itself
        if not self._started.wait(seconds):
            self._check()
        return self._started.is_set()

    def _started_call(self) -> PostedCall:
        if isinstance(self._call, Exception):
            raise copy(self._call)
        return self._call


class Sequencer:
    def __init__(self) -> None:
        self.queue = TaskQueue("order")
        self.callbacks_make_calls = False

    def run(self, start: Start, after: Sequence[PostedCall] = (), may_block: bool = False) -> PostedCall:
        """`may_block` says that `start` has to connect, and so waits for the other ranks."""
        turn = this_thread.turn
        if turn and turn.queue is self.queue and not turn.is_over.is_set():
            return self._run_in_turn(turn, start, after)
        if after or may_block or not self.queue.is_idle():
            return DeferredCall(self.queue, start, after)
        return start()

    def _run_in_turn(self, turn: Turn, start: Start, after: Sequence[PostedCall]) -> PostedCall:
        """A callback's call goes before those that are waiting for the turn to end."""
        self.callbacks_make_calls = True
        turn.waits += 1
        try:
            for call in after:
                if call.has_started():
                    call.wait()
            return start()
        finally:
            turn.waits -= 1
