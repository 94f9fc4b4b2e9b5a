"""NCCL, for the calls on CUDA tensors that the reducers lack. It connects only when a call needs it."""

from collections.abc import Sequence
from copy import copy
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from allsum._backend.calls import PostedCall
from allsum._backend.errors import backend_error
from allsum._backend.fallback import FallbackCall, call_inner_group, make_inner_group, unregistered, with_temporaries
from allsum._backend.tensors import Copy
from allsum._backend.torch_call import TorchCall


class NcclRoute:
    def __init__(
        self, store: Any, rank: int, global_ranks: Sequence[int], timeout: timedelta, name: str, options: object
    ) -> None:
        """`store` must be unique to this attempt. `options` are used if they are NCCL's."""
        self._store, self._rank, self._global_ranks = store, rank, global_ranks
        self._timeout, self._name, self._options = timeout, name, options
        self.group: Any = None
        self.backend: Any = None
        self._last_collective: Any = None
        self._batch: tuple[torch.device, list[Copy]] | None = None  # the copies follow the batch's one work

    def make(self, device: torch.device, connects: bool = False) -> None:
        """Without `connects`, no rank waits for another until a call involves both."""
        if self.group is not None:
            return
        if not dist.is_nccl_available():
            raise backend_error("this call on CUDA tensors needs NCCL, which this torch was built without")
        kind = dist.ProcessGroupNCCL.Options
        options = copy(self._options) if isinstance(self._options, kind) else kind()
        options._timeout, options.global_ranks_in_group = self._timeout, self._global_ranks
        options.group_name = self._name
        self.backend = self._make_backend(options, device, connects)
        self.group = make_inner_group(self.backend, dist.ProcessGroup.BackendType.NCCL, device)

    def run(self, torch_call: TorchCall, device: torch.device, in_batch: bool) -> tuple[Any, PostedCall | None]:
        """Gives NCCL's work, and a call to stand for it if copies have to follow. NCCL gives no work for a call
        that it ran on the caller's own stream.
        """
        arguments, copies = with_temporaries(torch_call, self._rank, allows_in_place=True)
        self.make(device)
        if in_batch and self._batch is None:
            self._batch = device, []
            self.group._start_coalescing(device)
        work = call_inner_group(self.group, torch_call.method, arguments)
        if self._batch:
            self._batch[1].extend(copies)
            return work, None
        if work is not None and torch_call.is_collective() and not torch.cuda.is_current_stream_capturing():
            self._last_collective = work
        if not copies:
            return work, None
        call = FallbackCall([] if work is None else [work], copies, device)
        if work is None:
            call.order()
        return work, call

    def end_batch(self) -> PostedCall | None:
        if self._batch is None:
            return None
        (device, copies), self._batch = self._batch, None
        with unregistered():
            work = self.group._end_coalescing(device)
        return FallbackCall([] if work is None else [work], copies, device)

    def order_after_last_collective(self) -> None:
        """A group's collectives run in order, whichever route they take."""
        work, self._last_collective = self._last_collective, None
        if work is not None:
            work.wait()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        if self.group is not None:
            self.group.set_timeout(timeout)

    def _make_backend(self, options: Any, device: torch.device, connects: bool) -> Any:
        arguments = self._store, self._rank, len(self._global_ranks), options, device
        if connects and not options.lazy_init:
            return dist.ProcessGroupNCCL(*arguments)
        # This one makes a communicator for each pair of ranks, so that a first send needs no third rank.
        options.lazy_init = True
        return c10d.ProcessGroupNCCLLazy(*arguments)
