"""Prepares a call for Gloo or NCCL, which may treat any tensor as contiguous and unaliased."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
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
    unwrapped,
)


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
                self._copying = copy_on_current_stream(self._copies, self._device)
                self._copies = ()
            return self._copying


def _replaced(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_replaced(item, replace) for item in value]
    return replace(value) if isinstance(value, Tensor) else value


def with_temporaries(
    arguments: Sequence[Any], writes: int | None, disjoint: Sequence[Tensor]
) -> tuple[list[Any], list[Copy]]:
    """Puts temporaries in place of tensors that are not plain, and of outputs that overlap in `disjoint`.

    `writes` indexes the argument that holds the outputs. Also returns the copies that are due afterwards.
    """
    dense = [tensor for tensor in map(unwrapped, disjoint) if is_dense(tensor)]
    spans = list(map(span_of, dense))
    shared = {spans[index] for pair in overlapping_pairs(spans) for index in pair}
    copies: list[Copy] = []

    def for_input(tensor: Tensor) -> Tensor:
        tensor = unwrapped(tensor)
        return plain_copy(tensor) if is_dense(tensor) and not is_plain(tensor) else tensor

    def for_output(tensor: Tensor) -> Tensor:
        tensor = unwrapped(tensor)
        if not is_dense(tensor) or (is_plain(tensor) and span_of(tensor) not in shared):
            return tensor
        check_writable(tensor)
        # The temporary gets the old values, since a call may read its output or write only a part of it.
        copies.append((tensor, plain_copy(tensor)))
        return copies[-1][1]

    replaced = [
        _replaced(value, for_output if at == writes else for_input) for at, value in enumerate(arguments)
    ]
    return replaced, copies


def reduce_scatter_on_gloo(
    group: Any, parts: Sequence[Sequence[Tensor]], options: Any
) -> tuple[list[Any], list[Copy]]:
    """A reduce-scatter as an all-reduce and a copy. Each part is an output and then its input or inputs.

    Gloo's own is an all-reduce too, but it rewrites its output in every wait, and in torch 2.8 always sums.
    """
    rank, size = group.rank(), group.size()
    wholes, copies = [], []
    for output, *inputs in parts:
        check_writable(output)
        counts = [output.numel()] * size if len(inputs) == 1 else [tensor.numel() for tensor in inputs]
        whole = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
        fits = len(counts) == size and sum(counts) == whole.numel() and counts[rank] == output.numel()
        if not fits or whole.dtype != output.dtype:
            raise ValueError(
                f"allsum: an input of {whole.numel()} {whole.dtype} in {len(inputs)} tensors does not give "
                f"this one of {size} ranks an output of {output.numel()} {output.dtype}"
            )
        wholes.append(torch.view_as_real(whole) if whole.is_complex() else whole)
        copies.append((output, whole.split(counts)[rank].view(output.shape)))
    all_reduce = c10d.AllreduceOptions()
    all_reduce.reduceOp, all_reduce.timeout = options.reduceOp, options.timeout
    return [group.allreduce([whole], all_reduce) for whole in wholes], copies
