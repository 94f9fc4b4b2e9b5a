"""The methods of torch's Backend, which its dispatcher calls with arguments in one form."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allsum._backend.errors import BadArgument
from allsum._backend.join import Classes, Joined, Membership, join, join_survivors
from allsum._backend.monitored_barrier import monitored_barrier
from allsum._backend.shrink_group import watch_for_shrinks
from allsum._backend.steps import Part, Steps
from allsum._backend.torch_call import TorchCall
from allsum._backend.uncompiled import uncompiled
from allsum._counters import Counters

Tensors = list[Tensor]
_SHRINK_ABORT = 1  # dist.SHRINK_ABORT, which an older torch lacks

# Torch's wrapper for debugging holds only the C++ half of a backend, which has none of these methods.
_alive: set["Collectives"] = set()


@uncompiled
class Collectives:
    """All that a torch before 2.14 can use too, which allows no subclass of Backend."""

    _classes = Classes()
    supports_shrinking = True

    def __init__(self, membership: Membership, joined: Joined | None = None) -> None:
        self._membership = membership
        world = collectives_of(dist.group.WORLD)
        self._joined: Joined = joined or join(membership, world._joined.job if world else "", self._classes)
        self._router = self._joined.router
        self._subgroups: dict[tuple[int, ...], Collectives] = {}
        _alive.add(self)
        watch_for_shrinks()

    # ---- Through the reducers ----

    def allreduce(self, tensors: Tensors, opts: Any) -> Any:
        return self._in_place("all_reduce", "allreduce", tensors, opts, Steps.all_reduce)

    allreduce_sparse = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        return self._in_place("reduce", "reduce", tensors, opts, partial(Steps.reduce, root=opts.rootRank))

    def broadcast(self, tensors: Tensors, opts: Any) -> Any:
        fill = partial(Steps.broadcast, root=opts.rootRank)
        return self._in_place("broadcast", "broadcast", tensors, opts, fill)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Any:
        parts = [([tensor], Steps.all_reduce) for tensor in tensors]
        return self._run(
            TorchCall("all_reduce", "allreduce_coalesced", [tensors, opts], tensors, tensors, parts)
        )

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        parts = _list_parts(Steps.all_gather_list, inputs, outputs)
        return self._apart("all_gather", "allgather", [outputs, inputs, opts], parts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        if any(len(of_a_rank) != len(inputs) for of_a_rank in outputs):
            raise BadArgument(
                f"each rank's list of outputs needs {len(inputs)} tensors, as many as the inputs"
            )
        parts = [(part, Steps.all_gather_list) for part in zip(inputs, *outputs, strict=True)]
        return self._apart("all_gather", "allgather_coalesced", [outputs, inputs, opts], parts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Any:
        parts = [([output, input], Steps.all_gather)]
        return self._apart("all_gather", "_allgather_base", [output, input, opts], parts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        parts = _paired(Steps.all_gather, outputs, inputs)
        return self._apart("all_gather", "allgather_into_tensor_coalesced", [outputs, inputs, opts], parts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        parts = _list_parts(Steps.reduce_scatter_list, outputs, inputs)
        return self._apart("reduce_scatter", "reduce_scatter", [outputs, inputs, opts], parts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Any:
        parts = [([output, input], Steps.reduce_scatter)]
        return self._apart("reduce_scatter", "_reduce_scatter_base", [output, input, opts], parts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        parts = _paired(Steps.reduce_scatter, outputs, inputs)
        return self._apart(
            "reduce_scatter", "reduce_scatter_tensor_coalesced", [outputs, inputs, opts], parts
        )

    def barrier(self, opts: Any) -> Any:
        return self._return(self._router.barrier(opts.timeout, opts.asyncOp), None)

    # ---- Counted, and given to Gloo or NCCL ----

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        return self._apart("gather", "gather", [outputs, inputs, opts])

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Any:
        return self._apart("gather", "gather_single", [output, input, opts])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        return self._apart("scatter", "scatter", [outputs, inputs, opts])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        return self._apart("all_to_all", "alltoall", [outputs, inputs, opts])

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any
    ) -> Any:
        ranks = len(self._membership.global_ranks)
        for tensor, sizes in ((output, output_sizes), (input, input_sizes)):
            if not sizes and tensor.numel() % ranks:  # an old Gloo would cut an element in two
                raise BadArgument(f"{tensor.numel()} elements cannot be shared equally by {ranks} ranks")
        return self._apart("all_to_all", "alltoall_base", [output, input, output_sizes, input_sizes, opts])

    def send(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._run(TorchCall("send", "send", [tensors, peer, tag], tensors, []))

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._run(TorchCall("recv", "recv", [tensors, peer, tag], [], tensors))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self._run(TorchCall("recv", "recv_anysource", [tensors, tag], [], tensors))

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        group, seconds = self._membership, opts.timeout.total_seconds()
        monitored_barrier(self._router.gloo, group.rank, group.global_ranks, seconds, wait_all_ranks)

    # ---- The rest ----

    def start_coalescing(self) -> None:
        self._router.start_batch()

    def end_coalescing(self) -> Any:
        return self._return(self._router.end_batch(), None)

    def set_timeout(self, timeout: timedelta) -> None:
        self._router.gloo.set_timeout(timeout)
        self._router.nccl.set_timeout(timeout)

    def failure(self) -> Exception | None:
        return self._router.failure()

    def shrink(self, excluded: list[int], flags: int = 0, options: object = None) -> "Collectives":
        """Unless it is to abort, it lets this rank's calls finish. The smaller group keeps the counters."""
        rest = self._membership.without(excluded, collectives_of(dist.group.WORLD) is self, options)
        joined = join_survivors(rest, self._joined, excluded, not flags & _SHRINK_ABORT, self._classes)
        # Every survivor is here by now. A call on the GPU may still be waiting for an excluded rank.
        self._router.abort()
        for subgroup in self._subgroups.values():
            subgroup.abort()
        return type(self)(rest, joined)

    def abort(self) -> None:
        self._router.abort()
        for group in (*self._subgroups.values(), *self._fallback_groups()):
            group.abort()

    def shutdown(self) -> None:
        _alive.discard(self)
        self._router.close()
        for group in (*self._subgroups.values(), *self._fallback_groups()):
            group.shutdown()

    def subgroup(self, ranks: tuple[int, ...]) -> "Collectives":
        """One that torch does not know of, and that ends with this group. Only `ranks` ask for it."""
        if ranks not in self._subgroups:
            whole = self._membership
            store = dist.PrefixStore(f"{self._joined.job}/subgroup-{hash(ranks)}", whole.store)
            self._subgroups[ranks] = type(self)(whole.split(store, ranks, whole.timeout, whole.name, None))
        return self._subgroups[ranks]

    def _as_process_group(self, store: Any, device: torch.device | None) -> Any:
        """For a backend that torch has not asked for by name. `device` is the group's `device_id`."""
        group = dist.ProcessGroup(store, self._membership.rank, len(self._membership.global_ranks))
        kind = dist.ProcessGroup.BackendType.CUSTOM
        group.bound_device_id = device
        group._set_default_backend(kind)
        for device_type in ("cpu", "cuda"):
            group._register_backend(torch.device(device_type), kind, self)
        return group

    def _fallback_groups(self) -> list[Any]:
        return [self._router.gloo.group, *self._router.nccl.groups.values()]

    def _in_place(
        self, collective: str, method: str, tensors: Tensors, opts: Any, fill: Callable[..., None]
    ) -> Any:
        # Several tensors stand for several devices of one rank, which only Gloo still supports.
        parts = [(tensors, fill)] if len(tensors) == 1 else []
        return self._run(TorchCall(collective, method, [tensors, opts], tensors, tensors, parts))

    def _apart(self, collective: str, method: str, arguments: list[Any], parts: Sequence[Part] = ()) -> Any:
        """For a method whose first argument holds the outputs, and whose second the inputs."""
        outputs, inputs = map(_flatten, arguments[:2])
        return self._run(TorchCall(collective, method, arguments, inputs, outputs, parts))

    def _run(self, torch_call: TorchCall) -> Any:
        return self._return(self._router.route(torch_call), torch_call)

    def _return(self, work: Any, torch_call: TorchCall | None) -> Any:
        """Sees every work on its way to torch."""
        return work


@uncompiled
class AllsumBackend(Collectives, c10d.Backend):
    supports_splitting = True  # torch also passes on `device_id` only to such a backend

    def __init__(self, membership: Membership, joined: Joined | None = None) -> None:
        c10d.Backend.__init__(self, membership.rank, len(membership.global_ranks))
        self._options = c10d.Backend.Options("allsum", membership.timeout)
        self._options.global_ranks_in_group = list(membership.global_ranks)
        self._options.group_name = membership.name
        self._device: torch.device | None = None
        Collectives.__init__(self, membership, joined)

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_coalescing(self) -> bool:
        """NCCL needs batch_isend_irecv as one batch. With Gloo, programs get a work for each transfer."""
        return bool(torch.cuda.is_initialized())

    def getBackendName(self) -> str:
        return "allsum"

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._device = device
            self._router.nccl.connect_all(device)

    def split(self, store: Any, ranks: list[int], opts: Any) -> "AllsumBackend | None":
        if self._membership.rank not in ranks:
            return None
        child = type(self)(self._membership.split(store, ranks, opts._timeout, opts.group_name, opts))
        if self._device is not None:
            child.eager_connect_single_device(self._device)
        return child

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Torch calls this on the ranks outside a new group, which have no part in making it."""

    def _get_sequence_number_for_group(self) -> int:
        return self._router.collectives

    def _set_sequence_number_for_group(self) -> None:
        pass


def collectives_of(group: Any, device_type: str | None = None) -> Collectives | None:
    devices = [device for device in getattr(group, "_device_types", ()) if device_type in (None, device.type)]
    backends = [group._get_backend(device) for device in devices]
    for backend in (getattr(group, "_collectives", None), *backends):
        # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each backend.
        if isinstance(found := getattr(backend, "wrapped_pg", backend), Collectives):
            return found
    return None


def counters_of(group: object) -> Counters:
    collectives = collectives_of(group)
    if collectives is None:
        raise TypeError(f"{group!r} is not a process group of the allsum backend")
    return collectives._router.counter_set.read()


def _flatten(value: Any) -> Tensors:
    return [value] if isinstance(value, Tensor) else [tensor for item in value for tensor in _flatten(item)]


def _list_parts(fill: Callable[..., None], own: Tensors, lists: list[Tensors]) -> list[Part]:
    return [([own[0], *lists[0]], fill)] if len(own) == len(lists) == 1 else []


def _paired(fill: Callable[..., None], outputs: Tensors, inputs: Tensors) -> list[Part]:
    if len(outputs) != len(inputs):
        raise BadArgument(f"the call has {len(outputs)} outputs for {len(inputs)} inputs")
    return [(pair, fill) for pair in zip(outputs, inputs, strict=True)]
