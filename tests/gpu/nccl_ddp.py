"""Ordinary DistributedDataParallel over NCCL, which knows nothing of allsum: one rank, on GPU 0.

It checks the averaged gradients against ones computed locally, and prints the bytes that it all-reduced.
"""

import copy
import os

import torch
import torch.distributed as dist

STEPS = 3


def loss_of(model: torch.nn.Module, rank: int, step: int) -> torch.Tensor:
    batch = torch.randn(16, 1024, generator=torch.Generator().manual_seed(100 * step + rank)).cuda()
    output: torch.Tensor = model(batch)
    return output.square().sum()


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(0)
    dist.init_process_group(
        "nccl",
        f"file://{os.environ['RENDEZVOUS']}",
        rank=rank,
        world_size=ranks,
        device_id=torch.device("cuda", 0),
    )
    group = dist.new_group(list(range(ranks)))  # with device_id, this splits the first
    torch.manual_seed(0)
    alone = torch.nn.Sequential(
        torch.nn.Linear(1024, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 512)
    ).cuda()
    together = torch.nn.parallel.DistributedDataParallel(
        copy.deepcopy(alone), device_ids=[0], process_group=group
    )
    for step in range(STEPS):
        together.zero_grad()
        alone.zero_grad()
        torch.autograd.backward(loss_of(together, rank, step))
        torch.autograd.backward([loss_of(alone, other, step) / ranks for other in range(ranks)])
        for ours, expected in zip(together.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-3, atol=1e-3)
    dist.destroy_process_group()
    print(f"all-reduced {STEPS * sum(p.numel() * p.element_size() for p in alone.parameters())} bytes")


if __name__ == "__main__":
    main()
