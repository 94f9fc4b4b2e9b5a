"""Sends each of a group's calls to the reducers or to what lies underneath, and counts it."""

import atexit
import math
import os
import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allsum._backend import tensors
from allsum._backend.calls import Call
from allsum._backend.futures import completers
from allsum._backend.links import Links
from allsum._backend.plans import Plan
from allsum._backend.tensors import Span, Unsupported
from allsum._backend.underneath import ForeignCall, GlooReduceScatter, Underneath
from allsum._backend.work import Work
from allsum._counters import Tally
from allsum._native import has_cuda_library

_EXIT_PATIENCE_SECONDS = 10
_POINT_TO_POINT = ("send", "recv")


@dataclass
class Request:
    collective: str  # as the counters name it
    method: str  # of torch's ProcessGroup
    arguments: Sequence[Any]  # for that method
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    # One for each collective that the call stands for: its tensors, and what to plan for them.
    parts: Sequence[tuple[Sequence[Tensor], Callable[..., None]]] = ()
    reduce_op: Any = None
    named: Mapping[str, Any] = field(default_factory=dict)  # more arguments for the method

    def size(self) -> int:
        return max(tensors.size_in_bytes(self.inputs), tensors.size_in_bytes(self.outputs))


@dataclass
class _Batch:
    """What has been called between torch's start and end of coalescing."""

    calls: list[Call] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    nccl_has_begun: bool = False


def read_strict() -> bool:
    text = os.environ.get("ALLSUM_STRICT", "").strip()
    if text.lower() not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"allsum: ALLSUM_STRICT is {text!r}; expected 1 or 0")
    return text.lower() in ("1", "true", "yes", "on")


class Router:
    def __init__(
        self, links: Links, underneath: Underneath, tally: Tally, strict: bool, left_out: Collection[str]
    ) -> None:
        self._links, self._underneath, self._tally = links, underneath, tally
        self._strict, self._left_out = strict, left_out
        self._rank, self._size = underneath.group.rank(), underneath.group.size()
        self._last_nccl_work: Any = None
        self._batch: _Batch | None = None
        self._is_aborted = False
        completers.hear_ctrl_c()
        for router in list(_open):
            if router._is_aborted:
                router.close()
        _open.add(self)

    def route(self, request: Request) -> Any:
        parts = [([tensors.unwrapped(tensor) for tensor in part], fill) for part, fill in request.parts]
        try:
            elements = [self._element_of(part, request.reduce_op) for part, _ in parts]
            if not elements:
                raise Unsupported("the reducers have no such collective")
        except Unsupported as reason:
            return self._fall_back(request, str(reason))

        reads, writes = _spans(request.inputs), _spans(request.outputs)
        self._links.in_flight.make_way(reads, writes)
        device = parts[0][0][0].device
        if device.type == "cuda" and self._last_nccl_work is not None:
            self._last_nccl_work.wait()
            self._last_nccl_work = None
        # All are planned, and so checked, before any is posted.
        plans = [Plan(self._rank, self._size, element) for element in elements]
        for plan, (part, fill) in zip(plans, parts, strict=True):
            fill(plan, *part)
        calls, uplink = [], request.collective == "reduce_scatter"
        for plan, (part, _) in zip(plans, parts, strict=True):
            claims = (reads, writes) if len(parts) == 1 else ([], _spans(part))
            call, route = self._links.run(plan, part[0].device, uplink, *claims)
            calls.append(call)
        self._tally.add(route, request.collective, request.size())
        if self._batch:
            self._batch.calls += calls
            self._batch.outputs += request.outputs
        return Work(calls, request.outputs, self._links.abort, is_gathered_list=request.method == "allgather")

    def barrier(self, timeout: timedelta) -> Work:
        # As with Gloo and NCCL, all that came before a barrier is done after it.
        earlier = self._links.in_flight.calls()
        self._links.synchronize_gpu()
        call, route = self._links.barrier()
        self._tally.add(route, "barrier", 0)
        return Work([*earlier, call], [], self._links.abort, barrier_timeout=timeout)

    def start_batch(self) -> None:
        self._batch = _Batch()

    def end_batch(self, device: torch.device) -> Work:
        batch, self._batch = self._batch or _Batch(), None
        if batch.nccl_has_begun and (work := self._underneath.group._end_coalescing(device)) is not None:
            batch.calls.append(ForeignCall(work))
        return Work(batch.calls, batch.outputs, self._links.abort)

    def abort(self) -> None:
        """Waits for nothing. The GPU may be stuck in a group that is to be aborted next, so the freeing is
        left until this group is destroyed, another is made or the process exits.
        """
        self._links.abort("the process group was aborted")
        self._is_aborted = True

    def close(self) -> None:
        if self not in _open:
            return
        _open.discard(self)
        try:
            self._links.end(math.inf)
        finally:
            self._links.free()
        if os.environ.get("ALLSUM_LOG_LEVEL", "").lower() == "info":
            sys.stderr.write(f"allsum: rank {self._rank} of {self._size}: {self._tally.read()}\n")

    def _element_of(self, part: Sequence[Tensor], reduce_op: Any) -> tensors.Element:
        if not all(map(tensors.is_dense, part)):
            raise Unsupported("the reducers take only dense tensors")
        device, dtype = part[0].device, part[0].dtype
        for tensor in part:
            if (tensor.device, tensor.dtype) != (device, dtype):
                raise ValueError(
                    f"allsum: one call has {dtype} on {device} and {tensor.dtype} on {tensor.device}"
                )
        if device.type not in ("cpu", "cuda") or device.type in self._left_out:
            raise Unsupported(f"allsum is not the backend for {device.type} tensors")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Unsupported("a call to the reducers cannot be captured in a CUDA graph")
        if device.type == "cuda" and not has_cuda_library():
            reason = "this allsum was built without liballsum-cuda, which needs CUDA's and NCCL's headers"
            warnings.warn(f"allsum: CUDA tensors do not use the reducers: {reason}", stacklevel=1)
            raise Unsupported(reason)
        return (
            tensors.copied_element(dtype) if reduce_op is None else tensors.reduced_element(dtype, reduce_op)
        )

    def _fall_back(self, request: Request, reason: str) -> Any:
        devices = {tensor.device for tensor in (*request.inputs, *request.outputs)}
        device = devices.pop() if devices else torch.device("cpu")
        if self._strict and self._size > 1 and device.type not in self._left_out:
            raise dist.DistBackendError(
                f"allsum: ALLSUM_STRICT refuses to give this {request.collective} to Gloo or NCCL: {reason}"
            )
        reads, writes = _spans(request.inputs), _spans(request.outputs)
        on_nccl = device.type == "cuda" and self._underneath.has_nccl
        # Under capture nothing may ask after earlier calls, and torch has waited for them all.
        capturing = on_nccl and torch.cuda.is_current_stream_capturing()
        if not capturing:
            self._links.in_flight.make_way(reads, writes)
        self._links.raise_if_ended()  # or it might pass on what a failed call left in a tensor
        if self._batch:
            self._batch.outputs += request.outputs
        if self._batch and on_nccl and not self._batch.nccl_has_begun:
            self._batch.nccl_has_begun = True
            self._underneath.group._start_coalescing(device)
        work = getattr(self._underneath.group, request.method)(*request.arguments, **request.named)
        self._tally.add("fallback", request.collective, request.size())
        if work is None or capturing or (self._batch and on_nccl):
            return work
        if request.collective == "reduce_scatter" and not on_nccl:
            call = GlooReduceScatter(work)
            self._links.in_flight.add(call, reads, writes)
            if self._batch:
                self._batch.calls.append(call)
            return Work([call], request.outputs, self._links.abort)
        if self._batch:
            self._batch.calls.append(ForeignCall(work))
        # A send or receive has no place in the order of collectives, and Gloo's can be awaited only once.
        if request.collective not in _POINT_TO_POINT:
            if on_nccl:
                self._last_nccl_work = work
            else:
                self._links.in_flight.add(ForeignCall(work), reads, writes)
        return work


def _spans(some: Sequence[Tensor]) -> list[Span]:
    return [tensors.span_of(tensor) for tensor in map(tensors.unwrapped, some) if tensors.is_dense(tensor)]


_open: set[Router] = set()


@atexit.register
def _close_all() -> None:
    """The interpreter is about to free tensors that the library may still be writing to."""
    ended_by_exception = hasattr(sys, "last_value")
    for router in list(_open):
        router._links.end(0 if ended_by_exception else _EXIT_PATIENCE_SECONDS)
    for router in list(_open):
        router.close()
    # A thread that is inside torch when the interpreter ends takes the process down.
    completers.wait_until_idle(_EXIT_PATIENCE_SECONDS)


os.register_at_fork(after_in_child=_open.clear)
