"""Sends each of a group's calls to the reducers, to Gloo or to NCCL, and counts it."""

import atexit
import os
import sys
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from allsum._backend import tensors, wires
from allsum._backend.calls import PostedCall
from allsum._backend.communicators import Communicators
from allsum._backend.errors import BadArgument, BadType, backend_error
from allsum._backend.futures import Futures
from allsum._backend.gloo import GlooRoute
from allsum._backend.nccl import NcclRoute
from allsum._backend.outcome import record_in_profiler
from allsum._backend.steps import Steps
from allsum._backend.survivors import Survivors
from allsum._backend.tasks import wait_until_all_are_idle
from allsum._backend.tensors import Unsupported
from allsum._backend.torch_call import TorchCall
from allsum._backend.work import Work
from allsum._counters import CounterSet
from allsum._elements import Element
from allsum._native import has_cuda_library

_EXIT_WAIT_SECONDS = 10


@dataclass
class _Batch:
    """The calls made between torch's start and end of coalescing."""

    calls: list[PostedCall] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


class Router:
    def __init__(
        self,
        communicators: Communicators,
        gloo: GlooRoute,
        nccl: NcclRoute,
        counter_set: CounterSet,
        strict: bool,
        work_class: type[Work],
    ) -> None:
        self._communicators, self.gloo, self.nccl = communicators, gloo, nccl
        self.counter_set, self._strict, self._work_class = counter_set, strict, work_class
        self._rank, self._size = gloo.group.rank(), gloo.group.size()
        self._usual_wire = wires.read_usual_wire()
        self._futures = Futures(communicators.fail, communicators.raise_if_ended)
        self._batch: _Batch | None = None
        self._is_aborted = False
        self.collectives = 0  # made so far
        self.left_out: Collection[str] = ()  # device types for which the program chose another backend
        for router in list(_open):
            if router._is_aborted:
                router.close()
        _open.add(self)

    def route(self, torch_call: TorchCall) -> Any:
        """Gives a Work, or None where NCCL's backend would."""
        self.collectives += torch_call.is_collective()
        reduce_op = getattr(torch_call.arguments[-1], "reduceOp", None)
        reason = "the reducers have no such collective"
        try:
            elements = [self._element_of(part, reduce_op) for part, _ in torch_call.parts]
        except Unsupported as unsupported:
            elements, reason = [], str(unsupported)
        if not elements:
            return self._fall_back(torch_call, reason)

        first = torch_call.parts[0][0][0]
        device = first.device
        for part, _ in torch_call.parts[1:]:
            if part[0].device != device:
                raise BadArgument(f"one call has tensors on {device} and on {part[0].device}")
        spans = torch_call.spans()
        after = self._communicators.in_flight.conflicts(*spans)
        make_steps = partial(
            Steps, self._rank, self._size, torch_call.parts, elements, self._usual_wire, wires.named_wire()
        )
        is_scatter = torch_call.collective == "reduce_scatter"
        if first.is_cuda:
            for earlier in after:
                earlier.order()
            if self._batch and (on_nccl := self.nccl.launch_batched_collectives()):
                on_nccl.order()
            self.nccl.order_after_last_collective()
            call, route = self._communicators.run_on_gpu(
                make_steps, device, is_scatter, torch_call.is_async()
            )
        else:
            call = self._communicators.run_on_host(make_steps(), after, is_scatter)
            route = self._communicators.host_route
        self._communicators.in_flight.add(call, *spans)
        self.counter_set.add(route, torch_call.collective, torch_call.size())
        return self._work_for(call, torch_call)

    def barrier(self, timeout: timedelta, is_async: bool) -> Work:
        self.collectives += 1
        # As with Gloo and NCCL, a barrier also waits for every earlier call.
        earlier = self._communicators.in_flight.calls()
        self.nccl.order_after_last_collective()
        call = self._communicators.barrier(self.nccl.device)
        self._communicators.in_flight.add(call)
        self.counter_set.add(self._communicators.host_route, "barrier", 0)
        work = self._work_class(
            [*earlier, call], [], self._futures, is_async=is_async, barrier_timeout=timeout
        )
        return _profiled(work, "barrier", [])

    def start_batch(self) -> None:
        self._batch = _Batch()

    def end_batch(self) -> Work:
        batch, self._batch = self._batch or _Batch(), None
        if on_nccl := self.nccl.end_batch():
            batch.calls.append(on_nccl)
        # Only a wait ends a send or a receive of Gloo's, so the outcome is left to the caller's.
        return self._work_class(batch.calls, batch.outputs, self._futures, is_collective=False)

    def hosts(self) -> int:
        return self._communicators.hosts

    def failure(self) -> Exception | None:
        return self._communicators.failure()

    def exclude(self, ranks: Collection[int], finish_calls: bool) -> Survivors:
        return self._communicators.exclude(ranks, finish_calls)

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
        if os.environ.get("ALLSUM_LOG_LEVEL", "").lower() == "info":
            sys.stderr.write(f"allsum: rank {self._rank} of {self._size}: {self.counter_set.read()}\n")

    def _work_for(self, call: PostedCall, torch_call: TorchCall) -> Work | None:
        is_collective = torch_call.is_collective()
        if self._batch:
            self._batch.calls.append(call)
            self._batch.outputs += torch_call.outputs
            if not is_collective:
                return None  # the batch's work stands for it
        work = self._work_class(
            [call],
            torch_call.outputs,
            self._futures,
            is_async=torch_call.is_async(),
            is_collective=is_collective,
        )
        name = "recvAnySource" if torch_call.method == "recv_anysource" else torch_call.collective
        return _profiled(work, name, torch_call.inputs or torch_call.outputs)

    def _element_of(self, part: Sequence[Tensor], reduce_op: Any) -> tuple[Element, Any]:
        if not all(map(tensors.is_dense, part)):
            raise Unsupported("the reducers take only dense tensors")
        first = part[0]
        for tensor in part[1:]:
            if (tensor.device, tensor.dtype) != (first.device, first.dtype):
                error = BadArgument if tensor.dtype == first.dtype else BadType
                raise error(
                    f"one call has {first.dtype} on {first.device} and {tensor.dtype} on {tensor.device}"
                )
        kind = "cpu" if first.is_cpu else first.device.type
        if kind not in ("cpu", "cuda") or kind in self.left_out:
            raise Unsupported(f"allsum is not the backend for {kind} tensors")
        if kind == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Unsupported("a call to the reducers cannot be captured in a CUDA graph")
        if kind == "cuda" and not has_cuda_library():
            reason = "this allsum was built without liballsum-cuda, which needs CUDA's and NCCL's headers"
            warnings.warn(f"allsum: CUDA tensors do not use the reducers: {reason}", stacklevel=1)
            raise Unsupported(reason)
        return tensors.element_of(first.dtype, reduce_op)

    def _fall_back(self, torch_call: TorchCall, reason: str) -> Any:
        given = (*torch_call.inputs, *torch_call.outputs)
        if not given:
            raise BadArgument("the call has no tensors")
        device = given[0].device
        if wire := wires.named_wire():
            raise BadArgument(f"this {torch_call.collective} cannot take the {wire} wire: {reason}")
        if self._strict and self._size > 1 and device.type not in self.left_out:
            name = torch_call.collective
            raise backend_error(f"ALLSUM_STRICT refuses to give this {name} to Gloo or NCCL: {reason}")
        work = (
            self._give_to_nccl(torch_call, device)
            if device.type == "cuda"
            else self._give_to_gloo(torch_call)
        )
        self.counter_set.add("fallback", torch_call.collective, torch_call.size())
        return work

    def _give_to_gloo(self, torch_call: TorchCall) -> Work | None:
        spans = torch_call.spans()
        after = self._communicators.in_flight.conflicts(*spans)
        self._communicators.raise_if_ended()
        if not torch_call.is_collective():
            return self._work_for(self.gloo.transfer(torch_call, after), torch_call)
        call = self.gloo.collective(torch_call, after)
        self._communicators.in_flight.add(call, *spans)
        return self._work_for(call, torch_call)

    def _give_to_nccl(self, torch_call: TorchCall, device: torch.device) -> Any:
        # Querying earlier calls is illegal during graph capture, and torch has already waited for them.
        if not torch.cuda.is_current_stream_capturing():
            for earlier in self._communicators.in_flight.conflicts(*torch_call.spans()):
                earlier.order()
        self._communicators.raise_if_ended()  # a failed call may have left garbage in these tensors
        started = self.nccl.run(torch_call, device, in_batch=self._batch is not None)
        if self._batch:
            self._batch.outputs += torch_call.outputs
        return self._work_for(started, torch_call) if isinstance(started, PostedCall) else started


def _profiled(work: Work, collective: str, inputs: Sequence[Tensor]) -> Work:
    if torch.autograd._profiler_enabled():
        record_in_profiler(f"allsum:{collective}", inputs, work.get_future_result())
    return work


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
    wait_until_all_are_idle(_EXIT_WAIT_SECONDS)


os.register_at_fork(after_in_child=_open.clear)
