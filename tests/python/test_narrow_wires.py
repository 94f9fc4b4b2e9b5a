"""A narrow wire follows the call that the user made, whatever steps the backend makes of it."""

import pytest
import torch
import torch.distributed as dist
from reference import assert_equal, of_all_ranks, total, values
from wire_cases import LARGE, check_coalesced, check_lists, rounded_sum


@pytest.mark.ranks(3, ALLSUM_WIRE="int8")
def test_lists_and_coalesced_calls(rank):
    check_lists("cpu")
    check_coalesced("cpu")
    shape = (3, 12_001)
    for dtype, op, fold in (
        (torch.bfloat16, dist.ReduceOp.SUM, rounded_sum),
        (torch.float64, dist.ReduceOp.SUM, sum),
        (torch.float32, dist.ReduceOp.MAX, lambda inputs: torch.stack(inputs).amax(0)),
    ):
        own = torch.empty(shape[1], dtype=dtype)
        dist.reduce_scatter(own, list(values(rank, shape, dtype)), op)
        assert_equal(own, fold([each[rank] for each in of_all_ranks(shape, dtype)]))


@pytest.mark.ranks(3, ALLSUM_WIRE=" BFloat16")
def test_a_list_takes_the_wire_however_it_is_spelt():
    check_lists("cpu", lambda inputs: sum(each.bfloat16().float() for each in inputs).bfloat16().float())


@pytest.mark.ranks(3, ALLSUM_WIRE="int8")
def test_blocks_follow_the_values_and_not_their_layout(rank):
    shape = (131, 127)
    tensor = values(rank, shape)
    tensor = tensor.t().contiguous().t() if rank == 1 else tensor
    dist.all_reduce(tensor)
    assert_equal(tensor, rounded_sum(of_all_ranks(shape)))

    tensor = values(rank, shape, torch.complex64)
    dist.group.WORLD.allreduce([tensor]).wait()
    expected = rounded_sum([torch.view_as_real(each) for each in of_all_ranks(shape, torch.complex64)])
    assert_equal(torch.view_as_real(tensor), expected)

    tensor = values(rank, shape)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(0.3))
    assert_equal(tensor, rounded_sum([each * 0.3 for each in of_all_ranks(shape)]))


@pytest.mark.ranks(3, ALLSUM_WIRE="int8")
def test_copies_and_small_sums_stay_exact(rank):
    shape = (LARGE,)
    shared, gathered, small = values(rank, shape), list(torch.empty(3, LARGE)), values(rank, (LARGE - 1,))
    dist.all_gather(gathered, shared)
    dist.broadcast(shared, 2)
    dist.all_reduce(small)
    assert_equal([gathered, shared, small], [of_all_ranks(shape), values(2, shape), total((LARGE - 1,))])
