"""Calls that go to Gloo, on tensors of any layout and with any operator."""

from datetime import timedelta
from functools import reduce

import pytest
import torch
import torch.distributed as dist
from ranks import BACKENDS_WITH_FALLBACKS, HAS_DISPATCHER
from reference import assert_equal, of_all_ranks, values
from torch.distributed import ReduceOp

RANKS, SHAPE = 3, (6, 4)
# Each takes a view of SHAPE out of an array of (12, 12).
VIEWS = [
    lambda array: array.view(-1)[5:29].view(SHAPE),
    lambda array: array[:6, 1:5],
    lambda array: array[::2, ::3],
    lambda array: array.view(-1)[:24].view(4, 6).t(),
    *[lambda array: array.view(-1)[:24].view(SHAPE)._neg_view()] * (not HAS_DISPATCHER),
]


class Arrays:
    """Gives views inside larger arrays, and checks all of each array afterwards."""

    def __init__(self, view):
        self._view, self._pairs = view, []

    def holding(self, before, after=None):
        actual, expected = (values(99, (12, 12), torch.int32) for _ in range(2))
        self._view(expected).copy_(before if after is None else after)
        self._pairs.append((actual, expected))
        return self._view(actual).copy_(before)

    def receiving(self, after):
        return self.holding(torch.zeros(SHAPE, dtype=torch.int32), after)

    def check(self):
        for actual, expected in self._pairs:
            assert_equal(actual, expected)


def post_collectives(arrays, inputs):
    rank, later = dist.get_rank(), {"async_op": True}
    mine, bits = inputs[rank], reduce(torch.bitwise_xor, inputs)
    yield dist.all_reduce(arrays.holding(mine, bits), ReduceOp.BXOR, **later)
    options = dist.AllreduceCoalescedOptions()
    options.reduceOp = ReduceOp.BXOR
    yield dist.group.WORLD.allreduce_coalesced([arrays.holding(mine, bits) for _ in range(2)], options)
    yield dist.reduce(arrays.holding(mine, bits) if rank == 1 else mine.clone(), 1, ReduceOp.BXOR, **later)
    yield dist.broadcast(arrays.holding(mine, inputs[2]), 2, **later)
    yield dist.all_gather([arrays.receiving(each) for each in inputs], arrays.holding(mine), **later)
    yield dist.all_gather_into_tensor(
        arrays.receiving(torch.cat([each[:2] for each in inputs])), arrays.holding(mine)[:2], **later
    )
    yield dist.reduce_scatter(
        arrays.receiving(reduce(torch.bitwise_xor, [each + rank for each in inputs])),
        [arrays.holding(mine + other) for other in range(RANKS)],
        ReduceOp.BXOR,
        **later,
    )
    gathered = [arrays.receiving(each) for each in inputs] if rank == 0 else None
    yield dist.gather(arrays.holding(mine), gathered, 0, **later)
    scattered = [arrays.holding(each) for each in inputs] if rank == 2 else None
    yield dist.scatter(arrays.receiving(mine), scattered, 2, **later)
    exchanged = torch.cat([each.chunk(RANKS)[rank] for each in inputs])
    yield dist.all_to_all_single(arrays.receiving(exchanged), arrays.holding(mine), **later)
    yield dist.all_to_all(
        [arrays.receiving(each + rank) for each in inputs],
        [arrays.holding(mine + other) for other in range(RANKS)],
        **later,
    )
    yield dist.group.WORLD.alltoall_base(
        input_split_sizes=[2] * RANKS,
        input=arrays.holding(mine),
        output_split_sizes=[2] * RANKS,
        output=arrays.receiving(exchanged),
    )


def check_point_to_point(arrays, inputs):
    rank = dist.get_rank()
    left, right = (rank - 1) % RANKS, (rank + 1) % RANKS
    receive = dist.irecv(arrays.receiving(inputs[left]), left)
    send = dist.isend(arrays.holding(inputs[rank]), right)
    assert receive.wait(timedelta(seconds=100)) and send.wait()
    ring = [
        dist.P2POp(dist.irecv, arrays.receiving(inputs[right]), right),
        dist.P2POp(dist.isend, arrays.holding(inputs[rank]), left),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    if rank == 0:
        assert dist.recv(arrays.receiving(inputs[2]), tag=1) == 2
    elif rank == 2:
        dist.send(arrays.holding(inputs[2]), 0, tag=1)


@pytest.mark.parametrize("backend", BACKENDS_WITH_FALLBACKS)
@pytest.mark.ranks(RANKS)
def test_every_call_on_every_layout(rank, backend):
    inputs = of_all_ranks(SHAPE, torch.int32)
    for index in range(len(VIEWS)):
        for way in ("wait", "future", "barrier"):
            arrays = Arrays(VIEWS[(index + rank) % len(VIEWS)])
            for work in list(post_collectives(arrays, inputs)):
                if way != "barrier":
                    (work.get_future() if way == "future" else work).wait()
            if way == "barrier":
                dist.barrier()
            check_point_to_point(arrays, inputs)
            arrays.check()

    shared = inputs[0][:1].expand(SHAPE) if rank == 0 else torch.empty_like(inputs[0])
    dist.broadcast(shared, 0)
    assert_equal(shared, inputs[0][:1].expand(SHAPE))
    with pytest.raises(ValueError, match="expanded"):
        dist.all_reduce(torch.ones(1, dtype=torch.int32).expand(4), ReduceOp.BOR)


@pytest.mark.parametrize("backend", BACKENDS_WITH_FALLBACKS)
@pytest.mark.ranks(RANKS)
def test_a_reduce_scatter_applies_its_operator(rank, backend):
    folds = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    inputs = of_all_ranks((RANKS, 5), torch.int64)
    for op, fold in folds.items():
        parts = torch.empty(4, 5, dtype=torch.int64)
        dist.reduce_scatter_tensor(parts[0], inputs[rank].view(-1), op)
        dist.reduce_scatter(parts[1], list(inputs[rank]), op)
        with dist._coalescing_manager():
            for part in parts[2:]:
                dist.reduce_scatter_tensor(part, inputs[rank].view(-1), op)
        assert_equal(parts, reduce(fold, inputs)[rank].expand(4, 5))
    mean = torch.empty(5)
    dist.reduce_scatter_tensor(mean, inputs[rank].float().view(-1), ReduceOp.AVG)
    assert_equal(mean, sum(inputs)[rank] / RANKS)
    with pytest.raises(ValueError, match="an input of 7"):
        dist.reduce_scatter_tensor(mean.int(), torch.ones(7).int(), ReduceOp.BOR)
