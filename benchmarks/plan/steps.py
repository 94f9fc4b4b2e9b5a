"""The collectives of a training step on the PyTorch backend, with no compute between them."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from lab_ranks import on_hosts
from torch.distributed.device_mesh import init_device_mesh

import allsum
from support.lab.cluster import Cluster
from support.processes import HarnessError

LAYERS, STEPS = 8, 3
WARM_UP_SECONDS = 5  # in which a job fits its chunks to the link, and first tries its own reducers

allsum.register()


def make_step(parallelism: str, ranks_on_host: int, size: int) -> tuple[Callable[[], None], torch.Tensor]:
    """Also gives the tensor in which the step leaves its sums. DDP's input is there too."""
    rank, world = dist.get_rank(), dist.get_world_size()
    shards = {"ddp": 1, "hybrid": ranks_on_host, "fsdp": world}[parallelism]
    count = size // 4 // LAYERS // shards
    gradients, whole = torch.full([count * shards], rank + 1.0), torch.empty(count * shards)
    weights, sums = torch.ones(count), torch.empty(LAYERS, count)

    def ddp() -> None:
        for work in [dist.all_reduce(bucket, async_op=True) for bucket in sums]:
            work.wait()

    if parallelism == "ddp":
        return ddp, sums
    mesh = init_device_mesh("cpu", (world // shards, shards), mesh_dim_names=("replicate", "shard"))
    gather = partial(dist.all_gather_into_tensor, whole, weights, mesh.get_group("shard"))

    def sharded() -> None:
        """In the order of FSDP2 on GPUs. On CPU tensors it would wait for each call."""
        for _ in range(LAYERS + 1):  # the forward pass, and the backward pass's first layer
            gather()
        all_reduces = []
        for layer, part in enumerate(sums):
            scatter = dist.reduce_scatter_tensor(
                part, gradients, group=mesh.get_group("shard"), async_op=True
            )
            if layer + 1 < LAYERS:
                gather()
            scatter.wait()
            if parallelism == "hybrid":
                all_reduces.append(dist.all_reduce(part, group=mesh.get_group("replicate"), async_op=True))
        for work in all_reduces:
            work.wait()

    return sharded, sums


def time_step(cluster: Cluster, workers: int, ranks_on_host: int, parallelism: str, size: int) -> float:
    """The hosts after the workers' are the pool."""

    def median_seconds(_: int) -> float:
        step, sums = make_step(parallelism, ranks_on_host, size)
        times: list[float] = []
        while sum(times[:-STEPS]) < WARM_UP_SECONDS:
            sums.fill_(dist.get_rank() + 1)
            dist.barrier()
            start = time.monotonic()
            step()
            slowest = torch.tensor(time.monotonic() - start)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            times.append(float(slowest))
        if not sums.eq(sum(range(dist.get_world_size() + 1))).all():
            raise HarnessError("a sum is wrong")
        return statistics.median(times[-STEPS:])

    env = cluster.start_pool(range(workers, cluster.hosts)).env if cluster.hosts > workers else {}
    hosts = sorted([*range(workers)] * ranks_on_host)
    return float(on_hosts(cluster, hosts, "allsum", median_seconds, env)[0])
