"""A call's handle in the hands of torch's C++: `wait_tensor`, and a Work that Python has dropped."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import wait_for
from reference import assert_equal, of_all_ranks, total, values
from torch._C._distributed_c10d import _get_work_registry_size
from torch.distributed import ReduceOp
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx
from torch.nn.parallel import DistributedDataParallel as DDP

wait_tensor = torch.ops._c10d_functional.wait_tensor


def coalesced(tensor):
    with dist._coalescing_manager(device=tensor.device, async_ops=True) as manager:
        dist.all_reduce(tensor[:2])
        dist.all_reduce(tensor[2:])
    return manager


def async_calls():
    """Each writes rank 0's tensor, which cannot happen before rank 1 has made the call too."""
    rank, inputs, later = dist.get_rank(), of_all_ranks((4,), torch.int64), {"async_op": True}
    mine, both, summed = inputs[rank], torch.cat(inputs), sum(inputs)
    halves = torch.cat([each[:2] for each in inputs])
    return [
        (lambda out: dist.all_reduce(out, **later), summed),
        (lambda out: dist.all_reduce(out, ReduceOp.BOR, **later), inputs[0] | inputs[1]),
        (coalesced, summed),
        (lambda out: dist.reduce(out, 0, **later), summed),
        (lambda out: dist.broadcast(out, 1, **later), inputs[1]),
        (lambda out: dist.all_gather_into_tensor(out, mine[:2], **later), halves),
        (lambda out: dist.all_gather([out[:2], out[2:]], mine[:2], **later), halves),
        (lambda out: dist.reduce_scatter_tensor(out, both + rank, **later), 2 * inputs[0] + 1),
        (lambda out: dist.reduce_scatter(out, [mine, mine], ReduceOp.BOR, **later), inputs[0] | inputs[1]),
        (lambda out: dist.gather(mine[:2], None if rank else [out[:2], out[2:]], 0, **later), halves),
        (lambda out: dist.scatter(out, inputs[::-1] if rank else None, 1, **later), inputs[1]),
        (lambda out: dist.all_to_all_single(out, mine, **later), halves),
        (lambda out: dist.isend(out, 0) if rank else dist.irecv(out, 1), inputs[1]),
    ]


@pytest.mark.ranks(2)
def test_wait_tensor_waits_for_every_async_call(rank, tmp_path):
    cases = itertools.count()
    for call, expected in async_calls():
        for stride, by_tensor in ((1, True), (2, True), (2, False)):
            out = values(rank, (4,), torch.int64).repeat_interleave(stride)[::stride]
            posted = tmp_path / str(next(cases))
            if rank == 1:
                wait_for(posted)
            with allow_inflight_collective_as_graph_input_ctx():
                work = call(out)
                posted.touch()
                # The manager's wait knows only of the batch's work, and torch has registered the call's own.
                if by_tensor or call is coalesced:
                    seen = wait_tensor(out).clone()
                work.wait()
            if rank == 0:
                assert_equal(seen if by_tensor else out, expected)
            assert _get_work_registry_size() == 0


@pytest.mark.ranks(2)
def test_a_wait_leaves_other_calls_on_the_storage_to_wait_tensor(rank):
    tensor = values(rank, (2, 5))
    with allow_inflight_collective_as_graph_input_ctx():
        first = dist.all_reduce(tensor[0], async_op=True)
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        dist.all_reduce(tensor[1], async_op=True)
        first.wait()
        if rank == 0:
            dist.send(torch.ones(1), 1)
        gc.collect()
        assert_equal(wait_tensor(tensor), total((2, 5)))
    assert _get_work_registry_size() == 0


@pytest.mark.ranks(3)
def test_join_divides_by_the_ranks_that_remain(rank):
    model = DDP(torch.nn.Linear(3, 1, bias=False))
    with model.join(divide_by_initial_world_size=False):
        for step in range(2 + rank):
            model.zero_grad()
            model(values(10 * step + rank, (3,))).sum().backward()
            inputs = [values(10 * step + other, (3,)) for other in range(3) if step < 2 + other]
            torch.testing.assert_close(model.module.weight.grad[0], sum(inputs) / len(inputs))


@pytest.mark.ranks(2)
def test_a_work_lives_as_long_as_cpp_holds_it_and_no_longer(rank):
    for awaited in (False, True):
        tensor = values(rank, (5,))
        work, watch = dist.all_reduce(tensor, async_op=True), weakref.ref(tensor)
        boxed = work.boxed()
        if awaited:
            work.wait()
        del work, tensor
        gc.collect()
        dist.barrier()
        assert_equal(dist.Work.unbox(boxed).get_future().wait(), [total((5,))])
        del boxed
        dist.barrier()
        gc.collect()
        assert watch() is None
