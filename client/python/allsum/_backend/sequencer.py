"""Starts a group's calls on CPU tensors in the order made, without blocking the caller."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field

import torch

from allsum._backend.calls import PostedCall
from allsum._backend.tasks import TaskQueue

Start = Callable[[], PostedCall]
_GRACE_SECONDS = 0.5


@dataclass
class Turn:
    """The time in which a future's callbacks run, and those of the futures that they ask for. `queue` starts
    no other task until it is over.
    """

    queue: TaskQueue
    is_over: threading.Event = field(default_factory=threading.Event)
    # Counts that need no lock: of futures whose callbacks have yet to return, and of their waits for calls.
    futures: list[None] = field(default_factory=list)
    waits: list[None] = field(default_factory=list)

    def end_future(self) -> None:
        self.futures.pop()
        if not self.futures:
            self.is_over.set()


class _ThisThread(threading.local):
    turn: Turn | None = None
    depth = 0  # 1 in a future's callback, 2 in that of a future which such a callback asked for, and so on


this_thread = _ThisThread()


class DeferredCall(PostedCall):
    """A call that `queue` starts, once the calls in `after` have finished."""

    def __init__(
        self,
        queue: TaskQueue,
        start: Start,
        after: Sequence[PostedCall],
        check: Callable[[float], None] = lambda _: None,  # given how long a wait has lasted, raises to end it
    ) -> None:
        self._queue, self._check = queue, check
        self._started = threading.Event()
        self._call: PostedCall | Exception = PostedCall()
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()  # each thread has its own

        def run() -> None:
            try:
                for call in after:
                    call.wait()
                with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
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
        began, finished = time.monotonic(), False
        try:
            while not self._wait_for_start(self._slice_before(deadline), time.monotonic() - began):
                if time.monotonic() >= deadline:
                    return False
            finished = self._started_call().wait(deadline)
        finally:
            self.abandoned = not finished
        return finished

    def source_rank(self) -> int:
        return self._started_call().source_rank()

    def _wait_for_start(self, seconds: float, waited: float = 0) -> bool:
        if self._started.is_set():
            return True
        if seconds > 0 and (turn := this_thread.turn) and turn.queue is self._queue:
            turn.is_over.set()  # the callback would wait for itself
        if not self._started.wait(seconds):
            try:
                self._check(waited)
            except RuntimeError:
                # A peer may have done its part and left before this rank's thread has noticed.
                if not self._started.wait(_GRACE_SECONDS):
                    raise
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
        turn.waits.append(None)
        try:
            for call in after:
                if call.has_started():
                    call.wait()
            return start()
        finally:
            turn.waits.pop()
