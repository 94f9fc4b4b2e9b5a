"""Gloo and NCCL, for the calls that the reducers do not support."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_Type = dist.ProcessGroup.BackendType


class FallbackBackends:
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
            # ProcessGroupNCCL connects on first use.
            options = dist.ProcessGroupNCCL.Options()
            options = nccl_options if isinstance(nccl_options, type(options)) else options
            options._timeout, options.global_ranks_in_group, options.group_name = timeout, global_ranks, name
            nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl/", store), rank, size, options)
            self._backends["cuda"] = (_Type.NCCL, nccl)
        # A separate group, since calling the methods of allsum's own would recurse.
        self.group = dist.ProcessGroup(store, rank, size)
        self.attach(self.group)

    def attach(self, group: Any) -> None:
        """Torch keeps a group's name and devices in its backends, and sends them what is not overridden."""
        group._set_default_backend(_Type.GLOO)
        for device, (backend_type, backend) in self._backends.items():
            group._register_backend(torch.device(device), backend_type, backend)
