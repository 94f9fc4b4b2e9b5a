"""The process group: torch's methods, under every name that they have had since 2.8."""

from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allsum._backend.communicators import Communicators
from allsum._backend.fallback_backends import FallbackBackends
from allsum._backend.own_reducer import choose_scope, share_own_reducers
from allsum._backend.rendezvous import Rendezvous
from allsum._backend.router import Router, TorchCall
from allsum._backend.steps import Part, Steps
from allsum._backend.uncompiled import uncompiled
from allsum._backend.work import Work
from allsum._counters import CounterSet, process_counters
from allsum._native import read_switch


def _flatten(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _flatten(item)


def _options(kind: Any, given: Any, *, op: Any = None, root: int | None = None) -> Any:
    """Most methods also have a short form, with an operator or a root in place of the options."""
    if isinstance(given, kind):
        return given
    options = kind()
    if isinstance(given, int):
        root = given
    elif isinstance(given, timedelta):
        options.timeout = given
    elif given is not None:
        op = given
    if root is not None:
        options.rootRank = root
    if op is not None:
        options.reduceOp = op
    return options


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _nested(lists: Any) -> list[list[Tensor]]:
    return [list(lists)] if lists and isinstance(lists[0], Tensor) else list(lists)


def _list_parts(fill: Callable[..., None], own: list[Tensor], lists: list[list[Tensor]]) -> list[Part]:
    return [([own[0], *lists[0]], fill)] if len(own) == len(lists) == 1 else []


def _position(keyword: str) -> tuple[bool, bool]:
    """Sorts keyword arguments as torch's methods list them: outputs, inputs, the rest."""
    holds_tensors = keyword.startswith(("output", "input", "tensor")) and "split" not in keyword
    return not holds_tensors, not keyword.startswith("output")


def _passed_on(collective: str, method: str, reads: int | None, writes: int | None) -> Callable[..., Any]:
    """A method for a collective that the reducers lack. `reads` and `writes` index its arguments."""

    def call(self: "AllsumGroup", *arguments: Any, **named: Any) -> Any:
        names = sorted(named, key=_position)
        given = [*arguments, *(named[name] for name in names)]
        inputs, outputs = ([] if at is None else list(_flatten(given[at : at + 1])) for at in (reads, writes))
        torch_call = TorchCall(collective, method, given, inputs, outputs, names=names, writes=writes)
        return self._router.route(torch_call)

    return call


@uncompiled
class AllsumGroup(dist.ProcessGroup):
    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        timeout: timedelta,
        *,
        name: str,
        global_ranks: Sequence[int] = (),
        left_out: Collection[str] = (),
        nccl_options: object = None,
    ) -> None:
        try:
            super().__init__(store, rank, size)  # split_group asks a group for its store
        except TypeError:
            super().__init__(rank, size)  # the only form that older versions allow a subclass
        strict = read_switch("ALLSUM_STRICT", default=False)
        has_own_reducer = read_switch("ALLSUM_OWN_REDUCER", default=True)
        self._store, self._timeout, self._left_out = store, timeout, left_out
        self._global_ranks = list(global_ranks or range(size))
        self._counter_set = CounterSet(process_counters)
        world = getattr(dist.group.WORLD, "_job", "")
        rendezvous = Rendezvous(store, self._global_ranks[rank], self._global_ranks, timeout, name, world)
        self._job, scope = rendezvous.join(partial(choose_scope, has_own_reducer))
        own_reducers = share_own_reducers(rendezvous, scope, store, has_own_reducer)
        # The prefix is unique to this attempt, so Gloo and NCCL cannot read an earlier attempt's addresses.
        own_store = dist.PrefixStore(self._job, store)
        self._fallback = FallbackBackends(own_store, rank, self._global_ranks, timeout, name, nccl_options)
        self._fallback.attach(self)
        communicators = Communicators(
            self._job, own_reducers, rank, self._global_ranks, timeout, self._counter_set
        )
        self._router = Router(communicators, self._fallback, self._counter_set, strict, left_out)

    def getBackendName(self) -> str:
        return "allsum"

    def shutdown(self) -> None:
        self._router.close()
        self._fallback.group.shutdown()

    def abort(self) -> None:
        self._router.abort()
        self._fallback.group.abort()

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "AllsumGroup | None":
        """Torch's own method would split only the fallback backends."""
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self.group_name}:split:{ranks}"
        group = AllsumGroup(
            dist.PrefixStore(f"{name}/", self._store),
            ranks.index(self.rank()),
            len(ranks),
            timeout or self._timeout,
            name=name,
            global_ranks=[self._global_ranks[rank] for rank in ranks],
            left_out=self._left_out,
            nccl_options=opts,
        )
        group._set_group_name(name)
        group._set_group_desc(group_desc or "split")
        return group

    # ---- Through the reducers ----

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Any:
        opts = _options(c10d.AllreduceOptions, opts, op=op)
        return self._in_place("all_reduce", "allreduce", tensors, opts, Steps.all_reduce)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, *, root: int | None = None) -> Any:
        opts = _options(c10d.ReduceOptions, opts, op=op, root=root)
        return self._in_place("reduce", "reduce", tensors, opts, partial(Steps.reduce, root=opts.rootRank))

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int | None = None) -> Any:
        opts = _options(c10d.BroadcastOptions, opts, root=root)
        fill = partial(Steps.broadcast, root=opts.rootRank)
        return self._in_place("broadcast", "broadcast", tensors, opts, fill)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Any:
        opts = _options(c10d.AllreduceCoalescedOptions, opts)
        parts = [([tensor], Steps.all_reduce) for tensor in tensors]
        return self._route("all_reduce", "allreduce_coalesced", [tensors], opts, parts)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Any:
        outputs, inputs = _nested(output_tensors), _listed(input_tensors)
        parts = _list_parts(Steps.all_gather_list, inputs, outputs)
        opts = _options(c10d.AllgatherOptions, opts)
        return self._route("all_gather", "allgather", [outputs, inputs], opts, parts)

    def allgather_coalesced(self, output_lists: Any, input_list: list[Tensor], opts: Any = None) -> Any:
        parts = [(part, Steps.all_gather_list) for part in zip(input_list, *output_lists, strict=True)]
        opts = _options(c10d.AllgatherOptions, opts)
        return self._route("all_gather", "allgather_coalesced", [output_lists, input_list], opts, parts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self._in_pairs("all_gather", "_allgather_base", output, input, opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        return self._in_pairs("all_gather", "allgather_into_tensor_coalesced", outputs, inputs, opts)

    def reduce_scatter(
        self, output_tensors: Any, input_tensors: Any, opts: Any = None, *, op: Any = None
    ) -> Any:
        outputs, inputs = _listed(output_tensors), _nested(input_tensors)
        parts = _list_parts(Steps.reduce_scatter_list, outputs, inputs)
        opts = _options(c10d.ReduceScatterOptions, opts, op=op)
        return self._route("reduce_scatter", "reduce_scatter", [outputs, inputs], opts, parts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        return self._in_pairs("reduce_scatter", "_reduce_scatter_base", output, input, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Any:
        return self._in_pairs("reduce_scatter", "reduce_scatter_tensor_coalesced", outputs, inputs, opts)

    def barrier(self, opts: Any = None, *, timeout: timedelta | None = None) -> Any:
        return self._router.barrier(_options(c10d.BarrierOptions, opts or timeout).timeout)

    def start_coalescing(self, device: torch.device) -> None:
        self._router.start_batch()

    def end_coalescing(self, device: torch.device) -> Work:
        return self._router.end_batch(device)

    # Other names of the same methods. One that is missing here would go to Gloo unnoticed.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    # ---- Counted, and given to Gloo or NCCL ----

    gather = _passed_on("gather", "gather", reads=1, writes=0)
    gather_single = gather_into_tensor = _passed_on("gather", "gather_single", reads=1, writes=0)
    scatter = _passed_on("scatter", "scatter", reads=1, writes=0)
    alltoall = _passed_on("all_to_all", "alltoall", reads=1, writes=0)
    all_to_all_single = alltoall_base = _passed_on("all_to_all", "alltoall_base", reads=1, writes=0)
    send = _passed_on("send", "send", reads=0, writes=None)
    recv = _passed_on("recv", "recv", reads=None, writes=0)
    recv_anysource = recvAnysource = _passed_on("recv", "recv_anysource", reads=None, writes=0)

    def _in_place(
        self, collective: str, method: str, tensors: Any, opts: Any, fill: Callable[..., None]
    ) -> Any:
        tensors = _listed(tensors)
        # Several tensors stand for several devices of one rank, which only Gloo still supports.
        parts = [(tensors, fill)] if len(tensors) == 1 else []
        return self._route(collective, method, [tensors], opts, parts)

    def _in_pairs(self, collective: str, method: str, outputs: Any, inputs: Any, opts: Any) -> Any:
        """An all-gather or reduce-scatter from one tensor into another, or several of them coalesced."""
        kind = c10d.AllgatherOptions if collective == "all_gather" else c10d.ReduceScatterOptions
        pairs = zip(_listed(outputs), _listed(inputs), strict=True)
        parts = [(pair, getattr(Steps, collective)) for pair in pairs]
        return self._route(collective, method, [outputs, inputs], _options(kind, opts), parts)

    def _route(
        self, collective: str, method: str, tensors: list[Any], opts: Any, parts: Sequence[Any]
    ) -> Any:
        """`tensors` are the method's outputs and inputs, or the one argument that is both."""
        outputs = list(_flatten(tensors[0]))
        inputs = outputs if len(tensors) == 1 else list(_flatten(tensors[1]))
        reduce_op = getattr(opts, "reduceOp", None)
        return self._router.route(
            TorchCall(collective, method, [*tensors, opts], inputs, outputs, parts, reduce_op)
        )
