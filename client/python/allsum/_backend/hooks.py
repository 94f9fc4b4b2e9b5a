"""Gives the calls of a DDP hook the same order on all ranks.

A hook such as PowerSGD makes calls from its futures' callbacks, while the backward pass goes on to the next
bucket. Which comes first would differ between ranks, and calls of one size would be summed wrongly. So a hook
starts only once the callbacks of its last run have returned. Futures on CUDA tensors need none of this, since
they are complete at once.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_MAKE_NO_CALL_FROM_CALLBACKS = {
    f"torch.distributed.algorithms.ddp_comm_hooks.default_hooks.{name}"
    for name in ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook")
} | {"allsum.hooks.error_feedback_hook"}


class Hook:
    """Counts the futures that a hook or its callbacks have asked of allsum, until their callbacks return."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
        self._function = function
        self._changed = threading.Condition()
        self._futures = 0

    def __call__(self, state: object, bucket: Any) -> Any:
        self._wait()
        this_thread.hook, before = self, this_thread.hook
        try:
            future = self._function(state, bucket)
        finally:
            this_thread.hook = before
        if bucket.is_last():
            self._wait()  # DDP's own call for unused parameters may follow
        return future

    def count(self, change: int) -> None:
        with self._changed:
            self._futures += change
            self._changed.notify_all()

    def _wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._futures == 0)


class _ThisThread(threading.local):
    hook: Hook | None = None  # that it runs, or whose callbacks it runs


this_thread = _ThisThread()


@functools.cache
def watch_for_hooks() -> None:
    """Torch tells a backend nothing of hooks, so this wraps the function by which DDP registers them."""
    register = dist._register_comm_hook

    def register_in_order(reducer: object, state: object, function: Callable[..., Any]) -> None:
        hook = Hook(function)
        register(reducer, state, function if hook.name in _MAKE_NO_CALL_FROM_CALLBACKS else hook)

    dist._register_comm_hook = register_in_order
