"""The handle that torch gets for a call."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from allsum._backend import registry
from allsum._backend.calls import PostedCall
from allsum._backend.errors import backend_error
from allsum._backend.futures import future_threads
from allsum._backend.lifetime import KeptWork
from allsum._backend.uncompiled import uncompiled

# These DDP hooks start collectives from a future's callbacks. With several buckets, all ranks make them in
# the same order only if each callback runs at once on the hook's own thread, as it does under NCCL.
_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."
_QUANTIZING_HOOKS = _HOOKS + "quantization_hooks"
_CHAINING_HOOKS = {_HOOKS + "powerSGD_hook", _HOOKS + "ddp_zero_hook", _QUANTIZING_HOOKS}


def _calling_modules() -> set[str]:
    names = set()
    frame: FrameType | None = sys._getframe(1)
    while frame:
        names.add(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return names


@uncompiled
class Work(KeptWork):
    def __init__(
        self,
        calls: Sequence[PostedCall],
        outputs: Sequence[Tensor],
        abort: Callable[[str], None],
        *,
        is_gathered_list: bool = False,
        barrier_timeout: timedelta | None = None,  # given for a barrier, whose wait holds up the host
    ) -> None:
        super().__init__()
        self._calls, self._outputs, self._abort = list(calls), list(outputs), abort
        self._is_gathered_list, self._barrier_timeout = is_gathered_list, barrier_timeout
        self._future: Any = None
        self._registered: Sequence[Tensor] = ()

    def _register(self, tensors: Sequence[Tensor]) -> "Work":
        """Makes `wait_tensor` on any of these tensors wait for this work."""
        if registry.is_enabled():
            self._registered = tensors
            registry.register(self, tensors)
        return self

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._wait(timeout)
        registry.unregister(self, self._registered)
        return True

    def _wait(self, timeout: timedelta = timedelta(0)) -> None:
        # To torch, a timeout of zero or less means no limit.
        seconds = (timeout or self._barrier_timeout or timedelta(0)).total_seconds()
        deadline = time.monotonic() + seconds if seconds > 0 else math.inf
        for call in self._calls:
            if (seconds > 0 or self._barrier_timeout is not None) and not call.wait(deadline):
                raise backend_error(f"the call timed out after {seconds:g} s, and is still in flight")
            call.order()

    def synchronize(self) -> None:
        for call in self._calls:
            if call.stream is not None:
                call.order()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(call.has_ended() for call in self._calls)

    def exception(self) -> Exception | None:
        try:
            for call in self._calls:
                call.poll()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self._outputs

    def source_rank(self) -> int:
        return self._calls[0].source_rank()

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def _make_future(self) -> Any:
        callers = _calling_modules()
        on_gpu = [tensor.device for tensor in self._outputs[:1] if tensor.is_cuda]
        # For a gathered list NCCL gives one stacked tensor, and Gloo the list.
        stack = self._is_gathered_list and (bool(on_gpu) or _QUANTIZING_HOOKS in callers)
        stack = stack and len({tensor.shape for tensor in self._outputs}) == 1
        future = torch.futures.Future(devices=on_gpu)

        def complete() -> bool:
            try:
                self._wait()
                outputs = [torch.stack(self._outputs)] if stack else self._outputs
            except Exception as error:
                future.set_exception(error)
                return False
            future.set_result(outputs)
            return True

        if on_gpu:
            # A CUDA future is complete at once. It records the current stream, and its users wait for that.
            with torch.cuda.stream(self._calls[-1].stream if self._calls else None):
                if complete():
                    return future  # `then` would block a stream from the pool that the program uses
        elif self.is_completed() or callers & _CHAINING_HOOKS:
            if complete():
                return future
        else:
            future_threads.submit(complete, self._abort)
        # In older versions set_exception only stores the exception as the value, which DDP takes for a tensor
        # and crashes on. An exception raised in a callback does fail the chained future.
        return future.then(lambda done: done.wait())
