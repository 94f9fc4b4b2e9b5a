"""Gloo and NCCL, for the calls that the reducers do not support."""

import math
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from allsum._backend.calls import Call

_Type = dist.ProcessGroup.BackendType


class ForeignCall(Call):
    """A collective of Gloo's or NCCL's."""

    def __init__(self, work: Any) -> None:
        self._work = work

    def poll(self, seconds: float = 0) -> bool:
        if not self._work.is_completed():
            time.sleep(min(seconds, 0.001))
            return False
        self._work.wait()
        return True

    def wait(self, deadline: float = math.inf) -> bool:
        # Gloo's sends and receives finish only inside a wait for them.
        return bool(self._work.wait()) if deadline == math.inf else super().wait(deadline)


class GlooReduceScatter(Call):
    """Gloo's writes its output only inside a wait, and again in every later one, so it gets just one."""

    def __init__(self, work: Any) -> None:
        self._work = work
        self._lock = threading.Lock()
        self._finished = False

    def poll(self, seconds: float = 0) -> bool:
        if seconds > 0:
            with self._lock:
                if not self._finished:
                    self._work.wait()
                    self._finished = True
        return self._finished


class Underneath:
    def __init__(
        self,
        store: Any,
        rank: int,
        global_ranks: Sequence[int],
        timeout: timedelta,
        name: str,
        nccl_options: object,
    ) -> None:
        size = len(global_ranks)
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo/", store), rank, size, timeout)
        self._backends = {"cpu": (_Type.GLOO, gloo), "cuda": (_Type.GLOO, gloo)}
        self.has_nccl = bool(torch.cuda.is_available() and dist.is_nccl_available())
        if self.has_nccl:
            # It connects on first use.
            options = dist.ProcessGroupNCCL.Options()
            options = nccl_options if isinstance(nccl_options, type(options)) else options
            options._timeout, options.global_ranks_in_group, options.group_name = timeout, global_ranks, name
            nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl/", store), rank, size, options)
            self._backends["cuda"] = (_Type.NCCL, nccl)
        # A group apart from allsum's own, whose methods would lead back to allsum's.
        self.group = dist.ProcessGroup(store, rank, size)
        self.attach(self.group)

    def attach(self, group: Any) -> None:
        """Torch keeps a group's name and devices in its backends, and gives them what is not overridden."""
        group._set_default_backend(_Type.GLOO)
        for device, (backend_type, backend) in self._backends.items():
            group._register_backend(torch.device(device), backend_type, backend)
