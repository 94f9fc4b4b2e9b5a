"""Starts a group's calls on CPU tensors in the order made, without blocking the caller."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from copy import copy

import torch

from allsum._backend.calls import PostedCall
from allsum._backend.tasks import TaskQueue
from allsum._handle import slice_before

Start = Callable[[], PostedCall]
_GRACE_SECONDS = 0.5


class DeferredCall(PostedCall):
    """A call that `queue` starts, once the calls in `after` have finished."""

    def __init__(
        self,
        queue: TaskQueue,
        start: Start,
        after: Sequence[PostedCall],
        check: Callable[[float], None] = lambda _: None,  # given how long a wait has lasted, raises to end it
    ) -> None:
        self._check = check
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

    def poll(self, seconds: float = 0) -> bool:
        return self._wait_for_start(seconds) and self._started_call().poll(seconds)

    def wait(self, deadline: float = math.inf) -> bool:
        began, finished = time.monotonic(), False
        try:
            while not self._wait_for_start(slice_before(deadline), time.monotonic() - began):
                if time.monotonic() >= deadline:
                    return False
            finished = self._started_call().wait(deadline)
        finally:
            self.abandoned = not finished
        return finished

    def source_rank(self) -> int:
        return self._started_call().source_rank()

    def _wait_for_start(self, seconds: float, waited: float = 0) -> bool:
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
        self._queue = TaskQueue("order")

    def run(self, start: Start, after: Sequence[PostedCall] = (), may_block: bool = False) -> PostedCall:
        """`may_block` says that `start` has to connect, and so waits for the other ranks."""
        if after or may_block or not self._queue.is_idle():
            return DeferredCall(self._queue, start, after)
        return start()
