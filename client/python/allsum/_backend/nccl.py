"""NCCL, for the calls on CUDA tensors that the reducers lack. It connects only when a call needs it.

A communicator of the whole group can be made only while every rank takes part. Unless `device_id` has had it
made at the start, sends and receives therefore use one for each pair of ranks.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allsum._backend.calls import PostedCall
from allsum._backend.errors import BadArgument, backend_error
from allsum._backend.fallback import FallbackCall, call_inner_group, make_inner_group, with_temporaries
from allsum._backend.tensors import Copy
from allsum._backend.torch_call import TorchCall

Members = tuple[int, ...]  # of a communicator, as ranks of the group


@dataclass
class _Batch:
    device: torch.device
    calls: dict[Members, list[tuple[str, list[Any]]]] = field(default_factory=lambda: defaultdict(list))
    copies: list[Copy] = field(default_factory=list)


class NcclRoute:
    def __init__(
        self,
        store: Any,
        rank: int,
        global_ranks: Sequence[int],
        timeout: timedelta,
        name: str,
        options: object,
    ) -> None:
        """`store` must be unique to this attempt. `options` are used if they are NCCL's."""
        self._store, self._rank, self._global_ranks = store, rank, global_ranks
        self._timeout, self._name, self._options = timeout, name, options
        self.everyone = tuple(range(len(global_ranks)))
        self.groups: dict[Members, Any] = {}
        self.has_connected_all = False  # when the group was made
        self.device: torch.device | None = None
        self._last_collective: Any = None
        self._batch: _Batch | None = None

    def connect_all(self, device: torch.device) -> None:
        if not getattr(self._options, "lazy_init", False):
            self.group_of(self.everyone, device)._get_backend(device).eager_connect_single_device(device)
            self.has_connected_all, self.device = True, device

    def group_of(self, members: Members, device: torch.device) -> Any:
        if members not in self.groups:
            if not dist.is_nccl_available():
                raise backend_error(
                    "this call on CUDA tensors needs NCCL, which this torch was built without"
                )
            kind = dist.ProcessGroupNCCL.Options
            options = copy(self._options) if isinstance(self._options, kind) else kind()
            name = self._name if members == self.everyone else f"{self._name}:{members[0]}-{members[-1]}"
            options._timeout, options.group_name = self._timeout, name
            options.global_ranks_in_group = [self._global_ranks[member] for member in members]
            store = dist.PrefixStore(name, self._store)
            backend = self._make_backend((store, members.index(self._rank), len(members), options), device)
            self.groups[members] = make_inner_group(backend, dist.ProcessGroup.BackendType.NCCL, device)
        return self.groups[members]

    def run(self, torch_call: TorchCall, device: torch.device, in_batch: bool) -> Any:
        """Gives NCCL's work, or a PostedCall if copies have to follow it, or None: NCCL has no work for a
        call in a batch, nor for one that it ran on the caller's own stream.
        """
        arguments, copies = with_temporaries(torch_call, self._rank, allows_in_place=True)
        members, self.device = self._members_of(torch_call), device
        if members != self.everyone:
            arguments[1] = members.index(arguments[1])
        is_pair = not torch_call.is_collective() and not self.has_connected_all
        # A pair's transfer is always in a batch. NCCL's older backend would not match it with one otherwise.
        if in_batch or is_pair:
            self._batch = self._batch or _Batch(device)
            self._batch.calls[members].append((torch_call.method, arguments))
            self._batch.copies += copies
            return None if in_batch else self.end_batch()
        work = call_inner_group(self.group_of(members, device), torch_call.method, arguments)
        if work is not None and torch_call.is_collective() and not torch.cuda.is_current_stream_capturing():
            self._last_collective = work
        if not copies:
            return work
        call = FallbackCall([] if work is None else [work], copies, device)
        if work is None:
            call.order()
        return call

    def end_batch(self) -> PostedCall | None:
        batch, self._batch = self._batch, None
        if batch is None:
            return None
        # Connecting blocks, so all ranks take their pairs in one order.
        works = [self._launch(members, batch) for members in sorted(batch.calls)]
        return FallbackCall([work for work in works if work is not None], batch.copies, batch.device)

    def launch_batched_collectives(self) -> PostedCall | None:
        """For a batch whose next call goes to the reducers, and must not overtake them."""
        calls = self._batch.calls.get(self.everyone, ()) if self._batch else ()
        return self.end_batch() if any(method not in ("send", "recv") for method, _ in calls) else None

    def order_after_last_collective(self) -> None:
        """A group's collectives run in order, whichever route they take."""
        work, self._last_collective = self._last_collective, None
        if work is not None:
            work.wait()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        for group in self.groups.values():
            group.set_timeout(timeout)

    def _members_of(self, torch_call: TorchCall) -> Members:
        if torch_call.method not in ("send", "recv"):
            return self.everyone
        peer = torch_call.arguments[1]
        if peer not in self.everyone:
            raise BadArgument(f"rank {peer} is not one of the group's {len(self.everyone)} ranks")
        return self.everyone if self.has_connected_all else tuple(sorted({self._rank, peer}))

    def _launch(self, members: Members, batch: _Batch) -> Any:
        group = self.group_of(members, batch.device)
        group._start_coalescing(batch.device)
        try:
            for call in batch.calls[members]:
                call_inner_group(group, *call)
        finally:
            work = call_inner_group(group, "_end_coalescing", [batch.device])
        return work

    def _make_backend(self, arguments: tuple[Any, ...], device: torch.device) -> Any:
        return dist.ProcessGroupNCCL(*arguments, device)
