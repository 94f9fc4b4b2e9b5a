"""Inputs, a small model, and reference results for them."""

from functools import reduce

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def values(rank, shape, dtype=torch.float32):
    """They differ by rank and position, and any rank can make any other's."""
    generator = torch.Generator().manual_seed(1000 + rank)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=dtype)
    numbers = torch.randn(shape, generator=generator, dtype=torch.float64)
    return numbers.to(dtype) if dtype.is_floating_point else (numbers * 50).long().to(dtype)


def of_all_ranks(shape, dtype=torch.float32):
    return [values(rank, shape, dtype) for rank in range(dist.get_world_size())]


def total(shape, dtype=torch.float32):
    return reduce(torch.add, of_all_ranks(shape, dtype))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_stride=False)


def check_sum(own, seeds, group=None):
    """An all-reduce of the values of seed `own` gives the sum of those of `seeds`."""
    tensor = values(own, (100,))
    dist.all_reduce(tensor, group=group)
    assert_equal(tensor, sum(values(seed, (100,)) for seed in seeds))


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 4))


MLP_BYTES = 4 * (33 * 128 + 129 * 128 + 129 * 4)


def loss_of(model, rank, step):
    return model(values(100 * step + rank, (8, 32))).float().square().mean()


def weights_of(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [tensor.detach().clone() for tensor in whole]


def fit(model, *ranks, steps=3, optimizer=None, clip=None):
    """Trains on the mean loss of these ranks' batches, and gives the weights."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        (sum(loss_of(model, rank, step) for rank in ranks) / len(ranks)).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return weights_of(model)


def sharded(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh, **options)
    return model
