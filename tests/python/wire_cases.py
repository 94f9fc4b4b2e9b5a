"""Torch's calls under a narrow ALLSUM_WIRE, for tensors on either kind of device."""

import torch
import torch.distributed as dist
from int8_reference import int8_sum
from reference import assert_equal, of_all_ranks, total, values

LARGE = 16 << 10  # the fewest fp32 values that are rounded


def rounded_sum(inputs):
    return torch.from_numpy(int8_sum([each.float().numpy() for each in inputs])).to(inputs[0].dtype)


def check_lists(device, fold=rounded_sum):
    """Each list is one call to its user, whether it becomes one step or one for each of three ranks."""
    rank = dist.get_rank()
    for sizes, is_rounded in (
        ([100] * 3, False),
        ([5461] * 3, False),
        ([5462] * 3, True),
        ([LARGE - 46, 45, 0], False),
        ([LARGE - 45, 45, 0], True),
    ):
        parts = [[part.clone() for part in each.split(sizes)] for each in of_all_ranks((sum(sizes),))]
        own = torch.empty(sizes[rank], device=device)
        dist.reduce_scatter(own, [part.to(device) for part in parts[rank]])
        assert_equal(own.cpu(), (fold if is_rounded else sum)([each[rank] for each in parts]))


def check_coalesced(device):
    """Each tensor is judged by its own size, so that no loss shares a scale or is rounded with a gradient."""
    shapes = [(1,), (LARGE - 1,), (LARGE + 5,), *[(3000,)] * 8]
    tensors = [values(dist.get_rank(), shape).to(device) for shape in shapes]
    dist.group.WORLD.allreduce_coalesced(tensors).wait()
    expected = [rounded_sum(of_all_ranks(shape)) if shape[0] >= LARGE else total(shape) for shape in shapes]
    assert_equal([tensor.cpu() for tensor in tensors], expected)
