"""For every built-in type, the PyTorch backend takes the route that `allsum plan` priced for it.

The tensors are on the CPU, and a host has at most two ranks. Types that give the same job share one run.
"""

import functools
import os
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from test_hosts import on_hosts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import allsum
from support.planned_job import built_in_types, priced_and_emitted

HOSTS, WIDTH = 4, 512
GRADIENT_BYTES = 4 * 2 * WIDTH * WIDTH


@functools.cache
def sent_by_a_host(parallelism, ranks, has_pool, settings):
    """What one step sends to reducers, in units of the gradients' size."""

    def step(rank):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))
        if parallelism == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
        else:
            shape = (HOSTS, ranks) if parallelism == "hybrid" else (HOSTS * ranks,)
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
            for module in (*model.children(), model):
                fully_shard(module, mesh=mesh)
        model(torch.rand(4, WIDTH) + rank).square().sum().backward()
        dist.barrier()
        return allsum.counters().bytes_sent

    env = {"ALLSUM_STRICT": "1", "ALLSUM_SERVERS": os.environ["ALLSUM_SERVERS"] if has_pool else ""}
    with tempfile.TemporaryDirectory() as folder:
        placement = sorted("abcd" * ranks)
        return sum(on_hosts(step, placement, Path(folder), **env, **dict(settings))) / HOSTS / GRADIENT_BYTES


@pytest.mark.parametrize(
    "flags",
    [
        "--parallelism fsdp --reducers 8",
        "--parallelism hybrid --backend allsum",
        "--wire int8 --step-time 100s",
    ],
)
def test_every_built_in_type(flags):
    on_backend = 0
    for machine in built_in_types():
        priced, job = priced_and_emitted(
            f"--workers {HOSTS} --worker-type {machine['name']} --model 1b {flags}"
        )
        if priced["job"]["backend"] == "nccl":
            assert (priced["job"]["kind"], job.reducers) == ("ring", 0)
            continue
        on_backend += 1
        assert job.reducers == priced["job"]["reducers"]
        sent = sent_by_a_host(priced["parallelism"], min(job.ranks, 2), job.reducers > 0, job.settings)
        expected = (priced["wire_bytes"] + 2 * priced["weight_bytes"] / HOSTS) / priced["bytes"]
        assert sent == pytest.approx(expected, rel=0.05), machine["name"]
    assert on_backend >= 10
