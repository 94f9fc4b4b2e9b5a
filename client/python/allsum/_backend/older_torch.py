"""All that a torch before 2.16 needs.

Before 2.14, Python cannot subclass Backend. In 2.14 and 2.15 it can, but the handle that torch then wraps
around a Work passes on only `wait` and `get_future`: `is_completed` stays false, and a receive has no source.
So here the process group itself is in Python, and returns the Work as it is. From 2.14 on its calls go
through the dispatcher on their way, for torch's tools to see.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allsum._backend.backend import AllsumBackend, Collectives, collectives_of
from allsum._backend.fallback import call_inner_group
from allsum._backend.gloo import LazyGloo
from allsum._backend.hooks import this_thread
from allsum._backend.join import Classes, Membership
from allsum._backend.nccl import NcclRoute
from allsum._backend.tensors import is_dense
from allsum._backend.torch_call import TorchCall
from allsum._backend.uncompiled import uncompiled
from allsum._backend.work import Work

IS_NEEDED = torch.__version__ < "2.16.0.dev0"
_HAS_BACKENDS = hasattr(c10d, "FlightRecorderHook")  # since 2.14
_Type = dist.ProcessGroup.BackendType
_CUDA = torch.device("cuda")


class _Gloo(LazyGloo):
    def _own_keys(self) -> list[str]:
        return [f"0/{self.backend.rank()}"]


class _Nccl(NcclRoute):
    def _make_backend(self, arguments: tuple[Any, ...], device: torch.device) -> Any:
        return dist.ProcessGroupNCCL(*arguments)  # it connects at its first call, on that call's GPU


@uncompiled
class _StorageWork(dist.Work):
    """Stands for a storage's works in the registry, which only `wait_tensor` empties, all at once."""

    def __init__(self, storage: int) -> None:
        super().__init__()
        self.storage = storage
        self.works: dict[Any, None] = {}  # an ordered set

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if _registered.get(self.storage) is self:
            del _registered[self.storage]
        return all(work.wait(timeout) for work in list(self.works))


@uncompiled
class _Work(Work):
    _tensors: Sequence[Tensor] = ()  # under which it is registered
    _is_gathered_list = False

    def __del__(self) -> None:
        # DDP's `join` keeps only the C++ half, whose wait would never end.
        if self._is_held_by_cpp():
            _dropped.add(self)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        super().wait(timeout)
        for tensor in self._tensors:
            if entry := _registered.get(tensor.untyped_storage()._cdata):
                entry.works.pop(self, None)
                if not entry.works:
                    torch.ops._c10d_functional.wait_tensor(tensor.detach())
        return True

    def _source_rank(self) -> int:
        return self.source_rank()

    def _value(self) -> list[Tensor]:
        # NCCL's backend gives a gathered list as one tensor, and the quantizing hooks rely on that anywhere.
        as_nccl = self._on_gpu or (this_thread.hook and "quantization_hooks" in this_thread.hook.name)
        stacks = self._is_gathered_list and as_nccl and len({each.shape for each in self._outputs}) == 1
        return [torch.stack(self.result())] if stacks else self.result()

    def _is_held_by_cpp(self) -> bool:
        # A pybind11 object begins with the address of its C++ object, in which c10::intrusive_ptr's count
        # follows the vtable pointer. One reference is the Python object's own.
        address = ctypes.c_void_p.from_address(id(self) + object.__basicsize__).value
        return bool(
            address and ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value > 1
        )


_registered: dict[int, _StorageWork] = {}
_dropped: set[_Work] = set()
_latest = threading.local()


@uncompiled
class _Collectives(AllsumBackend if _HAS_BACKENDS else Collectives):  # type: ignore[misc]
    _classes = Classes(_Gloo, _Nccl, _Work)

    def _return(self, work: Any, torch_call: TorchCall | None) -> Any:
        _dropped.difference_update([each for each in list(_dropped) if not each._is_held_by_cpp()])
        if isinstance(work, _Work) and torch_call:
            work._is_gathered_list = torch_call.method == "allgather"
        _latest.work, _latest.call = work, torch_call
        return work

    def _as_process_group(self, store: Any, device: torch.device | None) -> "Group":
        return Group(self._membership, device, self)


def _register(work: Any, torch_call: TorchCall | None) -> None:
    """For `wait_tensor`, as the methods that are overridden here would have done."""
    given = getattr(work, "_outputs", ()) if torch_call is None else torch_call.outputs or torch_call.inputs
    tensors = list(filter(is_dense, given))
    if isinstance(work, _Work):
        work._tensors = tensors
    for tensor in tensors:
        storage = tensor.untyped_storage()._cdata
        if storage not in _registered:
            _registered[storage] = _StorageWork(storage)
            c10d._register_work(tensor, _registered[storage])
        _registered[storage].works[work] = None


def _nested(value: Any, depth: int) -> Any:
    """Torch's methods also take a tensor for a list of one, and a functional collective's wrapped result."""
    if isinstance(value, Tensor):
        tensor = value.trigger_wait() if hasattr(value, "trigger_wait") else value
        return [_nested(tensor, depth - 1)] if depth else tensor
    if depth == 2 and value and isinstance(value[0], Tensor):
        value = [value]
    return [_nested(item, depth - 1) for item in value]


def _options(kind: Any, given: Sequence[Any]) -> Any:
    """In place of the options they also take a root, an operator or a timeout."""
    options = kind()
    for value in given:
        if isinstance(value, kind):
            return value
        if value is not None:
            setattr(options, {int: "rootRank", timedelta: "timeout"}.get(type(value), "reduceOp"), value)
    return options


def _position(keyword: str) -> tuple[bool, bool, bool, str]:
    """Sorts keyword arguments as torch's methods list them: tensors, split sizes, the rest; outputs first."""
    holds_tensors = keyword.startswith(("output", "input", "tensor")) and "split" not in keyword
    return not holds_tensors, "split" not in keyword, not keyword.startswith("output"), keyword


def _forwarded(method: str, kind: Any, *depths: int, others: int = 0) -> Callable[..., Any]:
    """`depths` say how deep in lists the tensors lie. `others` follow, and then options of `kind`."""

    def call(self: "Group", *arguments: Any, **named: Any) -> Any:
        given = [*arguments, *(named[name] for name in sorted(named, key=_position))]
        tensors, rest = map(_nested, given, depths), given[len(depths) :]
        return self._call(
            method, *tensors, *rest[:others], *([_options(kind, rest[others:])] if kind else [])
        )

    return call


@uncompiled
class Group(dist.ProcessGroup):
    def __init__(
        self, membership: Membership, device: torch.device | None, collectives: _Collectives | None = None
    ) -> None:
        store, rank, size = membership.store, membership.rank, len(membership.global_ranks)
        try:
            super().__init__(store, rank, size)  # split_group asks a group for its store
        except TypeError:
            super().__init__(rank, size)  # the only form that the oldest versions allow a subclass
        self._collectives = collectives or _Collectives(membership)
        self._inner = self._recorder = self._nccl = None
        self._has_begun, self._transfers_in_batch = False, 0
        self._attach_backends(self)
        if _HAS_BACKENDS:
            self.bound_device_id = device
            self._inner = dist.ProcessGroup(store, rank, size)
            self._attach_backends(self._inner)
            self._inner._set_group_name(membership.name)
            self._recorder = c10d.FlightRecorderHook.attach(self._inner)

    allreduce = _forwarded("allreduce", c10d.AllreduceOptions, 1)
    allreduce_coalesced = _forwarded("allreduce_coalesced", c10d.AllreduceCoalescedOptions, 1)
    reduce = _forwarded("reduce", c10d.ReduceOptions, 1)
    broadcast = _forwarded("broadcast", c10d.BroadcastOptions, 1)
    allgather = _forwarded("allgather", c10d.AllgatherOptions, 2, 1)
    allgather_coalesced = _forwarded("allgather_coalesced", c10d.AllgatherOptions, 2, 1)
    all_gather_single = _forwarded("all_gather_single", c10d.AllgatherOptions, 0, 0)
    all_gather_single_coalesced = _forwarded("all_gather_single_coalesced", c10d.AllgatherOptions, 1, 1)
    reduce_scatter = _forwarded("reduce_scatter", c10d.ReduceScatterOptions, 1, 2)
    reduce_scatter_single = _forwarded("reduce_scatter_single", c10d.ReduceScatterOptions, 0, 0)
    reduce_scatter_single_coalesced = _forwarded(
        "reduce_scatter_single_coalesced", c10d.ReduceScatterOptions, 1, 1
    )
    barrier = _forwarded("barrier", c10d.BarrierOptions)
    gather = _forwarded("gather", c10d.GatherOptions, 2, 1)
    gather_single = _forwarded("gather_single", c10d.GatherOptions, 0, 0)
    scatter = _forwarded("scatter", c10d.ScatterOptions, 1, 2)
    alltoall = _forwarded("alltoall", c10d.AllToAllOptions, 1, 1)
    all_to_all_single = _forwarded("all_to_all_single", c10d.AllToAllOptions, 0, 0, others=2)
    send = _forwarded("send", None, 1, others=2)
    recv = _forwarded("recv", None, 1, others=2)
    recv_anysource = _forwarded("recv_anysource", None, 1, others=1)

    def start_coalescing(self, device: torch.device) -> None:
        self._transfers_in_batch = 0
        self._collectives.start_coalescing()

    def end_coalescing(self, device: torch.device) -> Any:
        return self._take_latest(self._collectives.end_coalescing())

    # Other names of the same methods. Before 2.14, one that is missing here would go to Gloo unnoticed.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = (
        reduce_scatter_single,
        reduce_scatter_single_coalesced,
    )
    gather_into_tensor, alltoall_base, recvAnysource = gather_single, all_to_all_single, recv_anysource
    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def getBackendName(self) -> str:
        return "allsum"

    def abort(self) -> None:
        self._collectives.abort()

    def shutdown(self) -> None:
        if self._recorder:
            self._recorder.remove()
        self._collectives.shutdown()

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "Group | None":
        if self.rank() not in ranks:
            return None
        parent, name = self._collectives._membership, group_name or f"{self.group_name}:split:{ranks}"
        store = dist.PrefixStore(f"{name}/", parent.store)
        group = Group(parent.split(store, ranks, timeout or parent.timeout, name, opts), self.bound_device_id)
        if self.bound_device_id is not None:
            group._collectives.eager_connect_single_device(self.bound_device_id)
        group._set_group_name(name)
        group._set_group_desc(group_desc or "split")
        return group

    def _attach_backends(self, group: Any) -> None:
        """Torch keeps a group's name and devices in its backends."""
        router = self._collectives._router
        on_cpu = on_gpu = (
            (_Type.CUSTOM, self._collectives) if _HAS_BACKENDS else (_Type.GLOO, router.gloo.backend)
        )
        if not _HAS_BACKENDS and torch.cuda.is_available() and dist.is_nccl_available():
            # Torch connects this backend if there is a `device_id`, and tells no other.
            self._nccl = router.nccl.group_of(router.nccl.everyone, _CUDA)._get_backend(_CUDA)
            on_gpu = _Type.NCCL, self._nccl
        group._set_default_backend(on_cpu[0])
        group._register_backend(torch.device("cpu"), *on_cpu)
        group._register_backend(_CUDA, *on_gpu)

    def _begin(self) -> None:
        """Reads what torch has settled since it made this group."""
        self._has_begun, router = True, self._collectives._router
        if self._nccl is not None:
            router.nccl.has_connected_all = self._nccl._is_initialized()
        # A Python group gets every device, whatever a string such as "cpu:allsum,cuda:nccl" says.
        if config := dist.distributed_c10d._world.pg_backend_config.get(self):
            entries = [entry.split(":") for entry in config.split(",")]
            router.left_out = [device for device, name in entries if name != "allsum"]

    def _call(self, method: str, *arguments: Any) -> Any:
        if not self._has_begun:
            self._begin()
        if self._inner is not None:
            return self._take_latest(call_inner_group(self._inner, method, arguments))
        work = self._take_latest(getattr(self._collectives, method)(*arguments))
        if self._transfers_in_batch:
            self._transfers_in_batch -= 1
            return None if self._transfers_in_batch else self.end_coalescing(_CUDA)
        return work

    def _take_latest(self, returned: Any) -> Any:
        """There is none if the call ended in the dispatcher, as one on fake tensors does."""
        work, torch_call = vars(_latest).pop("work", returned), vars(_latest).pop("call", None)
        if work is not None and c10d._allow_inflight_collective_as_graph_input():
            _register(work, torch_call)
        return work


def _check_and_start_batch(transfers: list[Any]) -> None:
    """Before 2.14, batch_isend_irecv makes one batch only on torch's own groups, and NCCL hangs without it.
    The function by which it checks its list is the one place to learn of the batch.
    """
    _check_batch(transfers)
    group = transfers[0].group or dist.group.WORLD
    if isinstance(group, Group) and transfers[0].tensor.is_cuda:
        group.start_coalescing(_CUDA)
        group._transfers_in_batch = len(transfers)


def _find_backend_to_shrink(target: Any) -> Any:
    """Before 2.14, torch would find Gloo's or NCCL's."""
    return collectives_of(target["process_group"]) or _find_torchs_backend(target)


if not _HAS_BACKENDS and hasattr(dist.distributed_c10d, "shrink_group"):
    _find_torchs_backend = dist.distributed_c10d._validate_shrink_backend_requirements
    dist.distributed_c10d._validate_shrink_backend_requirements = _find_backend_to_shrink

if not _HAS_BACKENDS:
    _check_batch = dist.distributed_c10d._check_p2p_op_list
    dist.distributed_c10d._check_p2p_op_list = _check_and_start_batch


def make_collectives(membership: Membership) -> Collectives:
    """For any torch."""
    return _Collectives(membership) if IS_NEEDED else AllsumBackend(membership)


def make_group(membership: Membership, options: Any) -> Group:
    """Torch has put `device_id` on a group of its own, which this one replaces."""
    return Group(membership, getattr(getattr(options, "process_group", None), "bound_device_id", None))
