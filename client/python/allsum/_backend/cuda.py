"""CUDA tensors, by the rules of torch's NCCL backend. This has not run on a GPU.

A call runs on the communicator's own stream, after the work that was in the caller's stream when it was made.
Waiting for it blocks the waiter's stream and not the host.
"""

import os
import time
from collections.abc import Callable, Sequence
from ctypes import sizeof
from typing import Any

import torch

from allsum._backend.calls import PostedCall
from allsum._backend.steps import Steps
from allsum._backend.tensors import Copy, copy_all
from allsum._handle import Explain, Handle
from allsum._native import CudaOptions, Options, cuda_library


def read_exit_on_failure() -> bool:
    """Torch's NCCL watchdog ends the process unless this is 0 (NoHandling) or 2 (CleanUpOnly)."""
    for name in ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"):
        if text := os.environ.get(name, "").strip():
            if text not in ("0", "1", "2", "3"):
                raise ValueError(f"allsum: {name} is {text!r}; expected 0, 1, 2 or 3")
            return text in ("1", "3")
    return True


class StreamCall(PostedCall):
    """The work that has been queued on a stream so far.

    `tensors` must outlive that work. They are held until it has finished, or until `home`, the stream to
    which the allocator would give their memory next, has waited for it. With record_stream the memory would
    stay unusable for as long as the host runs ahead of the GPU.
    """

    def __init__(self, stream: Any, tensors: object = None, home: Any = None) -> None:
        self.stream, self._event = stream, stream.record_event()
        self._tensors, self._home = tensors, home

    def poll(self, seconds: float = 0) -> bool:
        if self._event.query():
            self._tensors = None
            return True
        time.sleep(min(seconds, 0.001))
        return False

    def order(self) -> None:
        waiter = torch.cuda.current_stream(self.stream.device)
        waiter.wait_event(self._event)
        if waiter == self._home:
            self._tensors = None

    def has_outcome(self, seconds: float) -> bool:
        return True


def copy_on_current_stream(copies: Sequence[Copy], device: torch.device, home: Any = None) -> PostedCall:
    """`home` is the stream on which the sources were allocated."""
    copy_all(copies)
    if device.type != "cuda":
        return PostedCall()
    stream = torch.cuda.current_stream(device)
    if copies and home is not None and home != stream:
        home.wait_stream(stream)
    return StreamCall(stream)


class CudaCall(StreamCall):
    def __init__(self, communicator: "CudaCommunicator", ticket: int, steps: Steps, home: Any) -> None:
        super().__init__(communicator.stream, steps, home)
        self._communicator, self._ticket = communicator, ticket
        self._is_good = False

    def poll(self, seconds: float = 0) -> bool:
        # The event also covers the copies out of temporaries, which follow the library's call.
        return self.has_outcome(seconds) and super().poll(seconds)

    def order(self) -> None:
        super().order()
        self.has_outcome(0)  # a failure also releases the stream, so raise one that is already known

    def has_outcome(self, seconds: float) -> bool:
        if not self._is_good:
            try:
                self._is_good = self._communicator.wait(self._ticket, seconds) or self._is_good
            except RuntimeError:
                if not self._is_good:  # another thread may have asked, and then closed the communicator
                    raise
        return self._is_good


class CudaCommunicator(Handle):
    def __init__(self, options: Options, device: torch.device, explain: Explain) -> None:
        # Torch hands out streams round robin from a small pool for each priority. At the default priority we
        # would share one with the program, whose work would queue behind a call that waits for the network.
        self.stream = torch.cuda.Stream(device, priority=-1)
        cuda_options = CudaOptions(sizeof(CudaOptions), device.index)
        super().__init__(cuda_library(), "allsum_cuda_", explain)
        self.open("comm_create", options, cuda_options)

    def set_exit_on_failure(self, enabled: bool) -> None:
        self.call_if_open("comm_set_exit_on_failure", enabled)

    def prepare(self, make_steps: Callable[[], Steps]) -> Steps:
        """Temporaries are allocated on the one stream that uses them, so they can be freed at any time."""
        with torch.cuda.stream(self.stream):
            return make_steps()

    def run(self, steps: Steps) -> CudaCall:
        home = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(home)
        with self as pointer, torch.cuda.stream(self.stream):
            steps.read_inputs()
            for step in steps:
                self.call(step.kind, *step.arguments(), pointer, self.stream.cuda_stream)
            copy_all(steps.copies)
            return CudaCall(self, self.function("last_ticket")(pointer), steps, home)

    def _network(self) -> Any:
        return self.function("comm_network")(self._pointer)
