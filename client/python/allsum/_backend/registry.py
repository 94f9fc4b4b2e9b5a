"""Torch's registry of work, in which `wait_tensor` looks up a tensor's storage.

Torch registers work inside the methods that this backend overrides, so the backend must do it. Only
`wait_tensor` removes entries, all of a storage's at once, so each storage gets one entry for all its works.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allsum._backend.tensors import is_dense
from allsum._backend.uncompiled import uncompiled


@uncompiled
class _StorageWork(dist.Work):
    def __init__(self, storage: int) -> None:
        super().__init__()
        self.storage = storage
        self.works: dict[Any, None] = {}  # an ordered set

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        with _lock:
            if _entries.get(self.storage) is self:
                del _entries[self.storage]
        for work in list(self.works):
            work.wait(timeout)
        return True


_lock = threading.Lock()
_entries: dict[int, _StorageWork] = {}


def is_enabled() -> bool:
    """Whether this thread is inside `allow_inflight_collective_as_graph_input_ctx`."""
    return bool(c10d._allow_inflight_collective_as_graph_input())


@contextmanager
def disabled() -> Iterator[None]:
    before = is_enabled()
    c10d._set_allow_inflight_collective_as_graph_input(False)
    try:
        yield
    finally:
        c10d._set_allow_inflight_collective_as_graph_input(before)


def register(work: Any, tensors: Sequence[Tensor]) -> None:
    with _lock:
        for tensor in filter(is_dense, tensors):
            storage = tensor.untyped_storage()._cdata
            if storage not in _entries:
                _entries[storage] = _StorageWork(storage)
                c10d._register_work(tensor, _entries[storage])
            _entries[storage].works[work] = None


def unregister(work: Any, tensors: Sequence[Tensor]) -> None:
    for tensor in filter(is_dense, tensors):
        with _lock:
            entry = _entries.get(tensor.untyped_storage()._cdata)
            if entry is None:
                continue
            entry.works.pop(work, None)
            if entry.works:
                continue
            del _entries[entry.storage]
        torch.ops._c10d_functional.wait_tensor(tensor.detach())
