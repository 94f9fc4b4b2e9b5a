"""Trains with DDP until the file in its argument exists. Rank 0 then repeats it all alone, and compares."""

import copy
import functools
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import allsum


def backward(model, step, rank):
    inputs = torch.randn(16, 64, generator=torch.Generator().manual_seed(100 * step + rank))
    loss = (model(inputs) - inputs[:, :8].tanh()).square().mean()
    model.zero_grad()
    loss.backward()
    return loss.item(), [weight.grad.clone() for weight in model.parameters()]


@torch.no_grad()
def descend(model, gradients):
    for weight, gradient in zip(model.parameters(), gradients, strict=True):
        weight.sub_(0.05 * gradient)


allsum.register()
dist.init_process_group("allsum")
rank, ranks = dist.get_rank(), dist.get_world_size()
assert ranks == 4, ranks  # dividing by which is exact, wherever DDP does it
torch.manual_seed(0)
alone = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 8))
model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))

losses = []
stop = torch.zeros(1)
while not stop:
    loss, gradients = backward(model, len(losses), rank)
    descend(model, gradients)
    losses.append(loss)
    time.sleep(0.05)
    stop.fill_(Path(sys.argv[1]).exists())
    dist.all_reduce(stop)
dist.destroy_process_group()

if rank == 0:
    for step in range(len(losses)):
        by_rank = [backward(alone, step, other)[1] for other in range(ranks)]
        descend(alone, [functools.reduce(torch.add, parts) / ranks for parts in zip(*by_rank, strict=True)])
    assert all(map(torch.equal, model.parameters(), alone.parameters())), "the weights differ"
    assert losses[-1] < losses[0] / 2, losses
    print(f"{len(losses)} steps, loss {losses[0]:.3f} to {losses[-1]:.3f}; the weights equal one process's")
