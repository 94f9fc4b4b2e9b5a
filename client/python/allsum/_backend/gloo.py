"""Gloo, for the calls on CPU tensors that the reducers lack. It connects only when a call needs it."""

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allsum._backend.calls import PostedCall
from allsum._backend.communicators import Communicators
from allsum._backend.errors import BadArgument, BadType, backend_error
from allsum._backend.fallback import FallbackCall, call_inner_group, make_inner_group, with_temporaries
from allsum._backend.sequencer import DeferredCall
from allsum._backend.tasks import TaskQueue
from allsum._backend.tensors import Copy, check_writable
from allsum._backend.torch_call import TorchCall

_CPU = torch.device("cpu")


class LazyGloo:
    """A Gloo that listens, and connects to each peer at the first call that involves it.

    It reads addresses from a store of this process alone, which `learn` fills with every rank's `record`.
    The host of the job's store may have left by the time of a first call.
    """

    def __init__(self, rank: int, size: int, timeout: timedelta, address: str) -> None:
        self._addresses = dist.HashStore()
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=True)]
        options._timeout, options._threads = timeout, 2
        self.backend = dist.ProcessGroupGloo(self._addresses, rank, size, options)

    def record(self) -> str:
        return json.dumps({key: self._addresses.get(key).hex() for key in self._own_keys()})

    def learn(self, records: Sequence[str | bytes]) -> None:
        for record in records:
            for key, value in json.loads(record).items():
                self._addresses.set(key, bytes.fromhex(value))

    def _own_keys(self) -> list[str]:
        return list(self._addresses.list_keys())


class GlooRoute:
    def __init__(self, gloo: Any, communicators: Communicators, timeout: timedelta) -> None:
        self.backend = gloo
        self.group = make_inner_group(gloo, dist.ProcessGroup.BackendType.GLOO, _CPU)
        self._communicators, self._timeout = communicators, timeout
        self._rank, self._size = gloo.rank(), gloo.size()
        self._reached: set[int | None] = {None}  # a receive from any rank waits for no connection
        self._has_met = self._size == 1
        # A first send or receive blocks until the peer makes one, so each peer and direction has a queue.
        self._transfers: dict[tuple[int | None, str], TaskQueue] = defaultdict(
            lambda: TaskQueue("connect", holds_up_exit=False)
        )

    def collective(self, torch_call: TorchCall, after: Sequence[PostedCall]) -> PostedCall:
        def start() -> PostedCall:
            self._communicators.raise_if_ended()  # a failed call may have left garbage in these tensors
            if torch_call.collective == "reduce_scatter" and torch_call.parts:
                calls, copies = self._as_all_reduces(torch_call)
            elif torch_call.method == "alltoall":
                calls, copies = self._as_one_all_to_all(*torch_call.arguments)
            else:
                arguments, copies = with_temporaries(torch_call, self._rank, allows_in_place=False)
                calls = [(torch_call.method, arguments)]
            if not self._has_met:
                self._connect_to_all()
            return FallbackCall([call_inner_group(self.group, *call) for call in calls], copies, _CPU)

        return self._communicators.sequencer.run(start, after, may_block=not self._has_met)

    def transfer(self, torch_call: TorchCall, after: Sequence[PostedCall]) -> PostedCall:
        """A send or a receive, which has no place in the order of collectives."""
        peer = None if torch_call.method == "recv_anysource" else torch_call.arguments[1]
        if peer is not None and (peer == self._rank or not 0 <= peer < self._size):
            raise BadArgument(f"rank {peer} is not one of the group's other {self._size - 1} ranks")
        if torch_call.arguments[-1] < 0:
            raise BadArgument(f"the tag is {torch_call.arguments[-1]}, but must not be negative")

        def start() -> PostedCall:
            self._communicators.raise_if_ended()
            arguments, copies = with_temporaries(torch_call, self._rank, allows_in_place=False)
            work = call_inner_group(self.group, torch_call.method, arguments)
            self._reached.add(peer)
            return FallbackCall([work], copies, _CPU, is_point_to_point=True)

        queue = self._transfers[peer, torch_call.collective]
        if queue.is_idle() and not after and peer in self._reached:
            return start()
        return DeferredCall(queue, start, after, partial(self._check_on, peer))

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self.group.set_timeout(timeout)

    def _check_on(self, peer: int | None, waited: float) -> None:
        """Gloo would wait five timeouts to connect, even for a peer that has died."""
        self._communicators.raise_if_lost(peer)
        if waited > (limit := self._timeout.total_seconds()) > 0:
            raise backend_error(
                f"Timed out waiting {limit:g} s for a send or receive of rank {peer} of this group"
            )

    def _connect_to_all(self) -> None:
        """From here on Gloo notices any rank's death. The barrier names one that has died before."""
        self._communicators.post_barrier().wait()
        exchange = [*torch.empty(2, self._size, device=_CPU), [], [], c10d.AllToAllOptions()]
        call_inner_group(self.group, "alltoall_base", exchange).wait()
        self._reached.update(range(self._size))
        self._has_met = True

    def _as_all_reduces(self, torch_call: TorchCall) -> tuple[list[tuple[str, list[Any]]], list[Copy]]:
        """Gloo's reduce-scatter is an all-reduce too, but it rewrites its output in every wait, and in torch
        2.8 always sums.
        """
        given, options = torch_call.arguments[-1], c10d.AllreduceOptions()
        options.reduceOp, options.timeout = given.reduceOp, given.timeout
        calls, copies = [], []
        for (output, *inputs), _ in torch_call.parts:
            whole, own = self._join(output, inputs)
            calls.append(
                ("allreduce", [[torch.view_as_real(whole) if whole.is_complex() else whole], options])
            )
            copies.append((output, own))
        return calls, copies

    def _as_one_all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], options: Any
    ) -> tuple[list[tuple[str, list[Any]]], list[Copy]]:
        """Gloo's form for lists needs tensors of one size, and older versions lack it."""
        if not len(outputs) == len(inputs) == self._size:
            raise BadArgument(
                f"{len(outputs)} outputs and {len(inputs)} inputs do not fit {self._size} ranks"
            )
        if len(dtypes := {tensor.dtype for tensor in (*outputs, *inputs)}) > 1:
            raise BadType(f"one call has tensors of {' and '.join(sorted(map(str, dtypes)))}")
        for output in outputs:
            check_writable(output)
        received, sent = ([tensor.numel() for tensor in side] for side in (outputs, inputs))
        whole_input = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
        whole_output = whole_input.new_empty(sum(received))
        parts = zip(outputs, whole_output.split(received), strict=True)
        copies = [(output, part.view(output.shape)) for output, part in parts]
        return [("alltoall_base", [whole_output, whole_input, received, sent, options])], copies

    def _join(self, output: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Gives a copy of a reduce-scatter's whole input, and this rank's part of it."""
        check_writable(output)
        counts = [output.numel()] * self._size if len(inputs) == 1 else [tensor.numel() for tensor in inputs]
        whole = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
        fits = (
            len(counts) == self._size
            and sum(counts) == whole.numel()
            and counts[self._rank] == output.numel()
        )
        if not fits or whole.dtype != output.dtype:
            raise BadArgument(
                f"an input of {whole.numel()} {whole.dtype} in {len(inputs)} tensors does not give "
                f"this one of {self._size} ranks an output of {output.numel()} {output.dtype}"
            )
        return whole, whole.split(counts)[self._rank].view(output.shape)
