"""Prepares a call for Gloo or NCCL, which may treat any tensor as contiguous and unaliased."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allsum._backend.calls import PostedCall
from allsum._backend.cuda import copy_on_current_stream
from allsum._backend.tensors import (
    Copy,
    check_writable,
    is_dense,
    is_plain,
    overlapping_pairs,
    plain_copy,
    span_of,
)
from allsum._backend.torch_call import TorchCall


class FallbackCall(PostedCall):
    """A call of Gloo's or NCCL's. Each work gets one wait, since Gloo's sends and receives allow no more."""

    def __init__(
        self,
        works: Sequence[Any],
        copies: Sequence[Copy],
        device: torch.device,
        is_point_to_point: bool = False,
    ) -> None:
        self._works, self._copies, self._device = works, copies, device
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        # Gloo's sends and receives finish only inside a wait for them.
        self._needs_wait = is_point_to_point
        self._lock = threading.Lock()
        self._copying: PostedCall | None = None
        self._failure: RuntimeError | None = None

    def poll(self, seconds: float = 0) -> bool:
        if not (self._copying or self._failure or all(work.is_completed() for work in self._works)):
            time.sleep(min(seconds, 0.001))
            return False
        return self._finish().poll(seconds)

    def wait(self, deadline: float = math.inf) -> bool:
        if deadline == math.inf:
            self._finish().order()
            return True
        if self._needs_wait:
            self._finish(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))
        return super().wait(deadline)

    def has_outcome(self, seconds: float) -> bool:
        return self.stream is not None or self.poll(seconds)  # NCCL's watchdog reports its own failures

    def source_rank(self) -> int:
        return int(self._works[0]._source_rank())

    def _finish(self, *timeout: timedelta) -> PostedCall:
        with self._lock:
            if self._failure:
                raise self._failure
            if not self._copying:
                try:
                    for work in self._works:
                        work.wait(*timeout)
                except RuntimeError as error:
                    self._failure = error
                    raise
                self._copying = copy_on_current_stream(self._copies, self._device, self.stream)
                self._copies = ()
            return self._copying


def make_inner_group(backend: Any, backend_type: Any, device: torch.device) -> Any:
    """A backend has all of its methods in Python only through a process group."""
    group = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
    if device.index is not None:
        group.bound_device_id = device  # or NCCL would guess one
    group._set_default_backend(backend_type)
    group._register_backend(torch.device(device.type), backend_type, backend)
    return group


def call_inner_group(group: Any, method: str, arguments: Sequence[Any]) -> Any:
    """Keeps the work out of the registry in which `wait_tensor` looks for the outer call's."""
    before = c10d._allow_inflight_collective_as_graph_input()
    c10d._set_allow_inflight_collective_as_graph_input(False)
    try:
        return getattr(group, method)(*arguments)
    finally:
        c10d._set_allow_inflight_collective_as_graph_input(before)


def _replaced(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_replaced(item, replace) for item in value]
    return replace(value) if isinstance(value, Tensor) else value


def with_temporaries(torch_call: TorchCall, rank: int, allows_in_place: bool) -> tuple[list[Any], list[Copy]]:
    """Gives the call's arguments with temporaries in place of tensors that are not plain and of outputs that
    overlap, and the copies that are due afterwards.
    """
    inputs = () if allows_in_place or torch_call.inputs is torch_call.outputs else torch_call.inputs
    dense = [tensor for tensor in (*torch_call.outputs, *inputs) if is_dense(tensor)]
    spans = list(map(span_of, dense))
    shared = {spans[index] for pair in overlapping_pairs(spans) for index in pair}
    copies: list[Copy] = []

    def for_input(tensor: Tensor) -> Tensor:
        return plain_copy(tensor) if is_dense(tensor) and not is_plain(tensor) else tensor

    def for_output(tensor: Tensor) -> Tensor:
        if not is_dense(tensor) or (is_plain(tensor) and span_of(tensor) not in shared):
            return tensor
        check_writable(tensor)
        # The temporary gets the old values, since a call may read its output or write only a part of it.
        copies.append((tensor, plain_copy(tensor)))
        return copies[-1][1]

    first, *others = torch_call.arguments
    is_root = torch_call.collective == "broadcast" and others[-1].rootRank == rank and len(first) == 1
    writes = torch_call.outputs and not is_root
    return [_replaced(first, for_output if writes else for_input), *_replaced(others, for_input)], copies
