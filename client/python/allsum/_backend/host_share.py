"""Shares out a host's sum among its ranks.

The wire rounds what a host sends, which is the sum of its ranks' values. To know that rounding, each rank
takes a share of the sum and gives zeros for the rest. The library's own sum of those is exact.
"""

import hashlib
import os
import socket
from pathlib import Path

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allsum._backend.backend import Collectives
from allsum._backend.errors import backend_error
from allsum._backend.residual import BLOCK
from allsum._native import host_id


class HostShare:
    """All of a group's ranks make one, between the same two calls."""

    def __init__(self, group: Collectives, device: torch.device) -> None:
        places, rank = _places(group, device), group._membership.rank
        ranks = tuple(other for other, place in enumerate(places) if place == places[rank])
        self._local_rank, self._local_size = ranks.index(rank), len(ranks)
        self.crosses_wire = len(ranks) < len(places)
        self._neighbours = group.subgroup(ranks) if self.crosses_wire and len(ranks) > 1 else None

    def take(self, values: Tensor) -> Tensor:
        """Leaves this rank's share of the host's sum in `values`, with zeros around it. Gives the share."""
        if self._neighbours is None:
            return values
        self._neighbours.allreduce([values], c10d.AllreduceOptions()).wait()
        share = -(-values.numel() // (BLOCK * self._local_size)) * BLOCK
        before, own, after = values.tensor_split([share * self._local_rank, share * (self._local_rank + 1)])
        before.zero_()
        after.zero_()
        return own


def _places(group: Collectives, device: torch.device) -> list[int]:
    """A number for each rank. The library combines the ranks that have the same."""
    size = len(group._membership.global_ranks)
    if device.type == "cpu" and group._router.hosts() == size:
        return list(range(size))
    place = host_id() if device.type == "cpu" else _node_id()
    number = int.from_bytes(hashlib.sha256(place.encode()).digest()[:7], "big")
    own = torch.tensor([number], device="cpu")
    everyone = own.new_empty(size)
    group.all_gather_single(everyone, own, c10d.AllgatherOptions()).wait()
    places: list[int] = everyone.tolist()
    if device.type == "cpu" and len(set(places)) != group._router.hosts():
        raise backend_error("error feedback needs ALLSUM_SHARED_MEMORY to be the same on all ranks")
    return places


def _node_id() -> str:
    """As this_host in common/host/host_id.cpp. Unlike CPU ranks, GPUs combine across network namespaces."""
    if given := os.environ.get("NCCL_HOSTID", "").strip():
        return given
    return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text()}"
