"""A DDP job for check-packages. It must use the reducers, and match one process on the whole batch."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def train(model: torch.nn.Module, batch: torch.Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def main() -> None:
    dist.init_process_group("allsum")
    # Imported only now, since torch must find the backend by the package's entry point.
    import allsum

    assert Path(allsum.prefix()).is_relative_to(sys.prefix), allsum.prefix()
    torch.manual_seed(0)
    model, batch = torch.nn.Linear(64, 64), torch.randn(dist.get_world_size(), 8, 64)
    alone = copy.deepcopy(model)
    train(torch.nn.parallel.DistributedDataParallel(model), batch[dist.get_rank()])
    train(alone, batch)
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert allsum.counters().reducers["all_reduce"].calls >= 5
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
