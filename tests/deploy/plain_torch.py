"""A PyTorch program that knows no launcher. It checks sums until the file in its argument exists."""

import json
import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import allsum

allsum.register()
dist.init_process_group("allsum")
rank, ranks = dist.get_rank(), dist.get_world_size()
positions = torch.arange(1 << 18) % 1000

steps = 0
stop = torch.zeros(1)
while not stop:
    values = (positions * (rank + 1) + steps).float()
    dist.all_reduce(values)
    assert torch.equal(values.long(), positions * sum(range(ranks + 1)) + steps * ranks), (rank, steps)
    steps += 1
    if rank == 0 and steps % 10 == 0:
        os.write(1, f"step {steps}\n".encode())
        stop.fill_(Path(sys.argv[1]).exists())
    dist.all_reduce(stop)
summed = allsum.counters().reducers["all_reduce"].bytes
dist.destroy_process_group()

place = [rank, ranks, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])]
print("done", json.dumps({"place": place, "host": socket.gethostname(), "bytes_summed": summed}))
