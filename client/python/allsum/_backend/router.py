"""Sends each of a group's calls to the reducers or to the fallback backends, and counts it."""

import atexit
import os
import sys
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from allsum._backend import registry, tensors
from allsum._backend.calls import PostedCall
from allsum._backend.communicators import Communicators
from allsum._backend.errors import backend_error
from allsum._backend.fallback import FallbackCall, reduce_scatter_on_gloo, with_temporaries
from allsum._backend.fallback_backends import FallbackBackends
from allsum._backend.futures import future_threads
from allsum._backend.lifetime import release_unused
from allsum._backend.steps import Part, Steps
from allsum._backend.tensors import Copy, Span, Unsupported
from allsum._backend.work import Work
from allsum._counters import CounterSet
from allsum._native import has_cuda_library

_EXIT_WAIT_SECONDS = 10
_POINT_TO_POINT = ("send", "recv")


@dataclass
class TorchCall:
    collective: str  # as the counters name it
    method: str  # of torch's ProcessGroup
    arguments: Sequence[Any]  # for that method
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    parts: Sequence[Part] = ()
    reduce_op: Any = None
    names: Sequence[str] = ()  # of the last arguments, if they came as keywords
    writes: int | None = 0  # which argument holds the outputs

    def size(self) -> int:
        return max(tensors.size_in_bytes(self.inputs), tensors.size_in_bytes(self.outputs))

    def spans(self) -> tuple[list[Span], list[Span]]:
        """The memory that it reads, and that it writes."""
        return _spans(self.inputs), _spans(self.outputs)


@dataclass
class _Batch:
    """The calls made between torch's start and end of coalescing."""

    calls: list[PostedCall] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    nccl_copies: list[Copy] = field(default_factory=list)  # due after the one work that NCCL gives for all
    nccl_has_begun: bool = False


class Router:
    def __init__(
        self,
        communicators: Communicators,
        fallback: FallbackBackends,
        counter_set: CounterSet,
        strict: bool,
        left_out: Collection[str],
    ) -> None:
        self._communicators, self._fallback, self._counter_set = communicators, fallback, counter_set
        self._strict, self._left_out = strict, left_out
        self._rank, self._size = fallback.group.rank(), fallback.group.size()
        self._last_nccl_work: Any = None
        self._batch: _Batch | None = None
        self._is_aborted = False
        future_threads.watch_for_ctrl_c()
        for router in list(_open):
            if router._is_aborted:
                router.close()
        _open.add(self)

    def route(self, torch_call: TorchCall) -> Any:
        parts = [([tensors.unwrapped(tensor) for tensor in part], fill) for part, fill in torch_call.parts]
        try:
            elements = [self._element_of(part, torch_call.reduce_op) for part, _ in parts]
            if not elements:
                raise Unsupported("the reducers have no such collective")
        except Unsupported as reason:
            return self._fall_back(replace(torch_call, parts=parts), str(reason))

        device, *others = {part[0].device for part, _ in parts}
        if others:
            raise ValueError(f"allsum: one call has tensors on {device} and on {others[0]}")
        reads, writes = torch_call.spans()
        self._communicators.in_flight.order_after_conflicts(reads, writes)
        if device.type == "cuda" and self._last_nccl_work is not None:
            self._last_nccl_work.wait()
            self._last_nccl_work = None
        steps = Steps(self._rank, self._size, parts, elements)
        uplink = torch_call.collective == "reduce_scatter"
        call, route = self._communicators.run(steps, device, uplink, reads, writes)
        self._counter_set.add(route, torch_call.collective, torch_call.size())
        if self._batch:
            self._batch.calls.append(call)
            self._batch.outputs += torch_call.outputs
        return self._work_for(call, torch_call)

    def barrier(self, timeout: timedelta) -> Work:
        # As with Gloo and NCCL, a barrier also waits for every earlier call.
        earlier = self._communicators.in_flight.calls()
        self._communicators.synchronize_gpu()
        call, route = self._communicators.barrier()
        self._counter_set.add(route, "barrier", 0)
        return Work([*earlier, call], [], self._communicators.fail, barrier_timeout=timeout)

    def start_batch(self) -> None:
        self._batch = _Batch()

    def end_batch(self, device: torch.device) -> Work:
        batch, self._batch = self._batch or _Batch(), None
        if batch.nccl_has_begun:
            work = self._fallback.group._end_coalescing(device)
            batch.calls.append(FallbackCall([] if work is None else [work], batch.nccl_copies, device))
        return Work(batch.calls, batch.outputs, self._communicators.fail)._register(batch.outputs)

    def abort(self) -> None:
        """Does not free the communicators, which waits for a GPU that may be stuck in another group's call.
        They are freed when this group is destroyed, another is made or the process exits.
        """
        self._communicators.abort("the process group was aborted")
        self._is_aborted = True

    def close(self) -> None:
        if self not in _open:
            return
        _open.discard(self)
        try:
            self._communicators.end(finish_calls=True)
        finally:
            self._communicators.free()
            release_unused()
        if os.environ.get("ALLSUM_LOG_LEVEL", "").lower() == "info":
            sys.stderr.write(f"allsum: rank {self._rank} of {self._size}: {self._counter_set.read()}\n")

    def _work_for(self, call: PostedCall, torch_call: TorchCall) -> Work:
        is_list = torch_call.method == "allgather"
        work = Work([call], torch_call.outputs, self._communicators.fail, is_gathered_list=is_list)
        if self._batch:
            return work  # end_batch registers one work for the whole batch
        return work._register(torch_call.inputs if torch_call.collective == "send" else torch_call.outputs)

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

    def _fall_back(self, torch_call: TorchCall, reason: str) -> Any:
        devices = {tensor.device for tensor in (*torch_call.inputs, *torch_call.outputs)}
        device = devices.pop() if devices else torch.device("cpu")
        if self._strict and self._size > 1 and device.type not in self._left_out:
            name = torch_call.collective
            raise backend_error(f"ALLSUM_STRICT refuses to give this {name} to Gloo or NCCL: {reason}")
        on_nccl = device.type == "cuda" and self._fallback.has_nccl
        # Querying earlier calls is illegal during graph capture, and torch has already waited for them.
        capturing = on_nccl and torch.cuda.is_current_stream_capturing()
        if not capturing:
            self._communicators.in_flight.order_after_conflicts(*torch_call.spans())
        self._communicators.raise_if_ended()  # a failed call may have left garbage in these tensors
        if on_nccl:
            work = self._give_to_nccl(torch_call, device, capturing)
        else:
            work = self._give_to_gloo(torch_call, device)
        self._counter_set.add("fallback", torch_call.collective, torch_call.size())
        if self._batch:
            self._batch.outputs += torch_call.outputs
        return work

    def _give_to_gloo(self, torch_call: TorchCall, device: torch.device) -> Any:
        # Torch would register Gloo's own work, whose wait does not copy out of the temporaries.
        with registry.disabled():
            if torch_call.collective == "reduce_scatter" and torch_call.parts:
                parts = [part for part, _ in torch_call.parts]
                works, copies = reduce_scatter_on_gloo(self._fallback.group, parts, torch_call.arguments[-1])
            else:
                works, copies = self._pass_on(torch_call, allows_in_place=False)
        is_point_to_point = torch_call.collective in _POINT_TO_POINT
        call = FallbackCall(works, copies, device, is_point_to_point)
        if self._batch:
            self._batch.calls.append(call)
        # A send or receive has no place in the order of collectives.
        if not is_point_to_point:
            self._communicators.in_flight.add(call, *torch_call.spans())
        return self._work_for(call, torch_call) if copies or registry.is_enabled() else works[0]

    def _give_to_nccl(self, torch_call: TorchCall, device: torch.device, capturing: bool) -> Any:
        if self._batch and not self._batch.nccl_has_begun:
            self._batch.nccl_has_begun = True
            self._fallback.group._start_coalescing(device)
        works, copies = self._pass_on(torch_call, allows_in_place=True)
        work = works[0] if works else None
        if self._batch:
            self._batch.nccl_copies += copies
            return work
        if copies:
            work = self._work_for(FallbackCall(works, copies, device), torch_call)
            if not works:
                work.wait()
        if not capturing and work is not None and torch_call.collective not in _POINT_TO_POINT:
            self._last_nccl_work = work
        return work

    def _pass_on(self, torch_call: TorchCall, allows_in_place: bool) -> tuple[list[Any], list[Copy]]:
        """Calls Gloo or NCCL. NCCL returns no work for a call that it ran on the caller's own stream."""
        inputs = () if allows_in_place or torch_call.inputs is torch_call.outputs else torch_call.inputs
        is_root = torch_call.collective == "broadcast" and torch_call.arguments[-1].rootRank == self._rank
        writes = None if is_root and len(torch_call.outputs) == 1 else torch_call.writes
        arguments, copies = with_temporaries(torch_call.arguments, writes, [*torch_call.outputs, *inputs])
        unnamed = len(arguments) - len(torch_call.names)
        named = dict(zip(torch_call.names, arguments[unnamed:], strict=True))
        work = getattr(self._fallback.group, torch_call.method)(*arguments[:unnamed], **named)
        return [] if work is None else [work], copies


def _spans(some: Sequence[Tensor]) -> list[Span]:
    return [tensors.span_of(tensor) for tensor in map(tensors.unwrapped, some) if tensors.is_dense(tensor)]


_open: set[Router] = set()


@atexit.register
def _close_all() -> None:
    """Closes every group before the interpreter frees tensors that the library may still be writing to."""
    ended_by_exception = hasattr(sys, "last_value")
    for router in list(_open):
        router._communicators.end(finish_calls=not ended_by_exception)
    for router in list(_open):
        router.close()
    # A thread that is still inside torch when the interpreter ends would crash the process.
    future_threads.wait_until_idle(_EXIT_WAIT_SECONDS)


os.register_at_fork(after_in_child=_open.clear)
