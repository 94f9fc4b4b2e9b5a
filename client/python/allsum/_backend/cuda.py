"""CUDA tensors, by the rules of torch's NCCL backend. This has not run on a GPU.

A call runs on the communicator's own stream, after the work that was in the caller's stream when it was made.
Waiting for it blocks the waiter's stream and not the host.
"""

import os
import time
from collections.abc import Sequence
from ctypes import sizeof
from typing import Any

import torch

from allsum._backend.calls import PostedCall
from allsum._backend.communicator import Communicator, Explain
from allsum._backend.steps import Steps
from allsum._backend.tensors import Copy, copy_back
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
    """The work that has been queued on a stream so far."""

    def __init__(self, stream: Any) -> None:
        self.stream, self._event = stream, stream.record_event()

    def poll(self, seconds: float = 0) -> bool:
        if self._event.query():
            return True
        time.sleep(min(seconds, 0.001))
        return False

    def order(self) -> None:
        torch.cuda.current_stream(self.stream.device).wait_event(self._event)


def copy_on_current_stream(copies: Sequence[Copy], device: torch.device) -> PostedCall:
    copy_back(copies)
    if device.type != "cuda":
        return PostedCall()
    stream = torch.cuda.current_stream(device)
    for _, source in copies:
        source.record_stream(stream)
    return StreamCall(stream)


class CudaCall(StreamCall):
    def __init__(self, communicator: "CudaCommunicator", ticket: int) -> None:
        super().__init__(communicator.stream)
        self._communicator, self._ticket = communicator, ticket
        self._is_good = False

    def poll(self, seconds: float = 0) -> bool:
        if not self._is_good and self._communicator.wait(self._ticket, seconds):
            self._is_good = True
        # The event also covers the copies out of temporaries, which follow the library's call.
        return self._is_good and super().poll(seconds)

    def order(self) -> None:
        super().order()
        # A failure also releases the stream, so raise one that is already known.
        if not self._is_good:
            self._communicator.wait(self._ticket, 0)


class CudaCommunicator(Communicator):
    def __init__(self, options: Options, device: torch.device, explain: Explain) -> None:
        super().__init__(cuda_library(), "allsum_cuda_", explain)
        # Torch hands out streams round robin from a small pool for each priority. At the default priority we
        # would share one with the program, whose work would queue behind a call that waits for the network.
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._create(options, CudaOptions(sizeof(CudaOptions), device.index))

    def set_exit_on_failure(self, enabled: bool) -> None:
        self._call_if_open("comm_set_exit_on_failure", enabled)

    def run(self, steps: Steps) -> CudaCall:
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        # The allocator must not hand out a tensor's memory again before this stream is past the call.
        for pair in (*((step.source, step.target) for step in steps), *steps.copies):
            for tensor in pair:
                if tensor is not None:
                    tensor.record_stream(self.stream)
        with self._in_use() as handle, torch.cuda.stream(self.stream):
            for step in steps:
                self._call(step.kind, *step.arguments(), handle, self.stream.cuda_stream)
            copy_back(steps.copies)
            return CudaCall(self, self._function("last_ticket")(handle))

    def _network(self) -> Any:
        return self._function("comm_network")(self._handle)
