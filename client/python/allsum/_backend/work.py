"""The handle that torch gets for a call."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allsum._backend.calls import PostedCall
from allsum._backend.errors import backend_error
from allsum._backend.futures import Futures
from allsum._backend.outcome import COMM_ERROR, SUCCESS, Outcome
from allsum._backend.uncompiled import uncompiled

_NO_LIMIT = timedelta(0)


@uncompiled
class Work(dist.Work):
    def __init__(
        self,
        calls: Sequence[PostedCall],
        outputs: Sequence[Tensor],
        futures: Futures,
        *,
        is_async: bool = True,
        is_collective: bool = True,
        barrier_timeout: timedelta | None = None,  # given for a barrier, whose wait holds up the host
    ) -> None:
        super().__init__()
        self._calls, self._outputs, self._futures = calls, outputs, futures
        self._is_collective, self._barrier_timeout = is_collective, barrier_timeout
        self._on_gpu = [outputs[0].device] if outputs and outputs[0].is_cuda else []
        # Otherwise a wait that follows sees the outcome, which saves waking a thread.
        self._needs_watching = bool(self._on_gpu) or (is_async and is_collective)
        self._outcome = Outcome()
        self._future: Any = None

    def wait(self, timeout: timedelta = _NO_LIMIT) -> bool:
        self._wait(timeout)
        return True

    def synchronize(self) -> None:
        for call in self._calls:
            if call.stream is not None:
                call.order()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(call.has_ended() for call in self._calls)

    def result(self) -> list[Tensor]:
        return list(self._outputs)

    def source_rank(self) -> int:
        return self._calls[0].source_rank()

    def get_future_result(self) -> Any:
        if self._needs_watching:
            self._needs_watching = False
            self._futures.outcomes.submit(partial(self._outcome.watch, self._calls, self._futures.check))
        return self._outcome.future

    def get_future(self) -> Any:
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def _wait(self, timeout: timedelta = _NO_LIMIT) -> None:
        # To torch, a timeout of zero or less means no limit.
        seconds = (timeout or self._barrier_timeout or _NO_LIMIT).total_seconds()
        deadline = time.monotonic() + seconds if seconds > 0 else math.inf
        blocks_host = seconds > 0 or self._barrier_timeout is not None
        for call in self._calls:
            try:
                has_ended = not blocks_host or call.wait(deadline)
                if has_ended:
                    call.order()
            except RuntimeError:
                self._outcome.set(COMM_ERROR)
                raise
            if not has_ended:
                raise backend_error(f"the call timed out after {seconds:g} s, and is still in flight")
        if not self._on_gpu:
            self._outcome.set(SUCCESS)

    def _value(self) -> list[Tensor]:
        """The future's."""
        return self.result()

    def _make_future(self) -> Any:
        future = torch.futures.Future(devices=self._on_gpu)
        errors: list[Exception] = []

        def wait() -> None:
            try:
                self._wait()
            except Exception as error:
                errors.append(error)

        def finish() -> None:
            if errors:
                future.set_exception(errors.pop())
            else:
                future.set_result(self._value())

        # A CUDA future is complete at once: it records the current stream, and its users wait for that.
        if self._on_gpu or self.is_completed():
            with torch.cuda.stream(self._calls[-1].stream) if self._on_gpu and self._calls else nullcontext():
                wait()
                is_good = not errors
                finish()
            if is_good:
                return future  # on a GPU, `then` would block a stream from the pool that the program uses
        else:
            self._futures.complete(wait, finish, self._is_collective)
        # In older versions set_exception only stores the exception as the value, which DDP takes for a tensor
        # and crashes on. An exception raised in a callback does fail the chained future.
        return future.then(lambda done: done.wait())
