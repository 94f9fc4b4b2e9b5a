"""The rows of any_pool.py. allsum is told nothing but ALLSUM_SERVERS and the token."""

import hashlib
import os
import secrets
import signal
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # loaded on first use otherwise, by every rank
import torch.distributed as dist
from figures import KIB, MIB, Figure
from lab_ranks import on_hosts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import allsum
from support.lab.cluster import Cluster
from support.processes import HarnessError, Pool, wait_until

SIZE = 16 * MIB

allsum.register()
warnings.simplefilter("ignore", FutureWarning)


def sent_by_host() -> int:
    (line,) = (line for line in Path("/proc/self/net/dev").read_text().splitlines() if "eth0:" in line)
    return int(line.partition(":")[2].split()[8])


def bytes_of_a_step(wrap: Callable[[torch.nn.Module], torch.nn.Module], rank: int) -> float:
    """What this rank's host sends, headers included, over the gradient's size."""
    torch.manual_seed(0)
    model: torch.nn.Module = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    size = 4 * sum(parameter.numel() for parameter in model.parameters())
    model, steps = wrap(model), 3
    marks: list[int] = []
    for count in (2, steps):
        for _ in range(count):
            model.zero_grad()
            model(torch.rand(4, 1024) + rank).square().sum().backward()
        dist.barrier()
        marks.append(sent_by_host())
        dist.barrier()
    return (marks[1] - marks[0]) / steps / int(size)


def host_bytes(
    what: str, hosts: int, ranks: int, wrap: Callable[..., torch.nn.Module], at_most: float
) -> Iterator[Figure]:
    with Cluster(2 * hosts, 1000) as cluster:
        pool = cluster.start_pool(range(hosts, 2 * hosts))
        places = [rank // ranks for rank in range(hosts * ranks)]
        ours, gloo = (
            max(on_hosts(cluster, places, backend, partial(bytes_of_a_step, wrap), pool.env))
            for backend in ("allsum", "gloo")
        )
    yield Figure(f"{what}: a host sends", ours, "S", at_most=at_most)
    yield Figure("  with Gloo", gloo, "S")


def ddp() -> Iterator[Figure]:
    return host_bytes("DDP, 3 hosts of 4", 3, 4, DistributedDataParallel, 1.05)


def hybrid() -> Iterator[Figure]:
    def shard(model: torch.nn.Module) -> torch.nn.Module:
        mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("replicate", "shard"))
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh)
        return model

    return host_bytes("Hybrid sharding, 3 hosts of 2", 3, 2, shard, 1.05)


def one_host() -> Iterator[Figure]:
    return host_bytes("DDP, 4 ranks on one host, a remote pool", 1, 4, DistributedDataParallel, 0)


class AllReduce:
    """Values whose sum depends on the order of the fold."""

    def __init__(self, rank: int, size: int) -> None:
        def values(of: int) -> torch.Tensor:
            return torch.randn(size // 4, generator=torch.Generator().manual_seed(of))

        self._input = values(rank)
        self._expected = sum(map(values, range(1, dist.get_world_size())), values(0))
        self.digests: set[str] = set()

    def seconds(self, calls: int) -> float:
        """For one of so many calls, back to back."""
        buffers = [self._input.clone() for _ in range(calls)]
        dist.barrier()
        start = time.monotonic()
        for buffer in buffers:
            dist.all_reduce(buffer)
        seconds = torch.tensor([(time.monotonic() - start) / calls])
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        for buffer in buffers:
            if not torch.allclose(buffer, self._expected, atol=1e-5):
                raise HarnessError("a sum is wrong")
            self.digests.add(hashlib.sha1(buffer.numpy()).hexdigest())
        return float(seconds)

    def typical_seconds(self, rounds: int = 5, calls: int = 2) -> float:
        return statistics.median(self.seconds(calls) for _ in range(rounds))


def time_call(
    cluster: Cluster,
    workers: int,
    backend: str,
    env: Mapping[str, str],
    size: int = SIZE,
    rounds: int = 5,
    calls: int = 2,
) -> float:
    return float(
        on_hosts(
            cluster,
            range(workers),
            backend,
            lambda rank: AllReduce(rank, size).typical_seconds(rounds, calls),
            env,
        )[0]
    )


def speed_over_gloo(
    cluster: Cluster, workers: int, env: Mapping[str, str], size: int = SIZE, calls: int = 2
) -> float:
    gloo, ours = (
        time_call(cluster, workers, backend, env, size, calls=calls) for backend in ("gloo", "allsum")
    )
    return gloo / ours


def percent_of_link(cluster: Cluster, seconds: float) -> float:
    return 100 * SIZE * 8 / (cluster.mbit * 1e6) / seconds


def kill(pids: Sequence[int]) -> None:
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def one_reducer() -> Iterator[Figure]:
    with Cluster(5, 200) as cluster:
        yield Figure(
            "4 workers, one reducer: speed over Gloo",
            speed_over_gloo(cluster, 4, cluster.start_pool([4]).env),
            "x",
            1.1,
        )


def preempted() -> Iterator[Figure]:
    def lose_pool(pool: Pool, rank: int) -> tuple[float, float, set[str]]:
        call = AllReduce(rank, SIZE)
        before = call.typical_seconds(3)
        if rank == 0:
            threading.Timer(before / 2, kill, [[reducer.popen.pid for reducer in pool.reducers]]).start()
        call.seconds(2)
        return before, call.typical_seconds(), call.digests

    with Cluster(8, 200) as cluster:
        pool = cluster.start_pool(range(4, 8))
        ranks = on_hosts(cluster, range(4), "allsum", partial(lose_pool, pool), pool.env)
        gloo = time_call(cluster, 4, "gloo", {})
    yield Figure("4 workers, 4 reducers: speed over Gloo", gloo / ranks[0][0], "x")
    yield Figure("  once all four are killed in mid-call", gloo / ranks[0][1], "x", 0.97)
    yield Figure(
        "  different results, over all calls and ranks",
        len(set().union(*(rank[2] for rank in ranks))),
        "",
        at_most=1,
    )


def one_name() -> Iterator[Figure]:
    with Cluster(8, 200) as cluster:
        cluster.name_hosts("pool", range(4, 8))
        env = {**cluster.start_pool(range(4, 8)).env, "ALLSUM_SERVERS": "pool"}
        yield Figure(
            "One name with four addresses",
            percent_of_link(cluster, time_call(cluster, 4, "allsum", env)),
            "% of the link",
            95,
        )
        received = [cluster.traffic(host)[1] for host in range(4, 8)]
    yield Figure(
        "  the least used of the four", 100 * min(received) / sum(received), "% of the pool's bytes", 24
    )


def no_pool() -> Iterator[Figure]:
    with Cluster(8, 100) as cluster:
        yield Figure("No pool, 8 workers, 16 MiB: speed over Gloo", speed_over_gloo(cluster, 8, {}), "x", 1)
    with Cluster(8, 100, 2000) as cluster:
        yield Figure("  1 KiB, 2 ms between hosts", speed_over_gloo(cluster, 8, {}, KIB, calls=30), "x", 2)


def full_pool() -> Iterator[Figure]:
    with Cluster(8, 200) as cluster:
        time_call(cluster, 4, "allsum", cluster.start_pool(range(4, 8)).env, rounds=20)
        by_workers, to_pool = (
            sum(cluster.traffic(host)[side] for host in hosts)
            for side, hosts in enumerate([range(4), range(4, 8)])
        )
    yield Figure(
        "4 workers, 4 reducers, 40 calls: sent past the pool",
        100 * (1 - to_pool / by_workers),
        "% of the bytes",
    )


def other_links(reducers: int, mbit: int) -> float:
    """The share of the best speed that the formula allows, once the balance has had 30 calls to settle."""

    def settled(rank: int) -> float:
        call = AllReduce(rank, SIZE)
        call.typical_seconds(rounds=15)
        return call.typical_seconds()

    with Cluster(4 + reducers, 200) as cluster:
        for host in range(4, cluster.hosts):
            cluster.set_rate(host, mbit)
        seconds = on_hosts(
            cluster, range(4), "allsum", settled, cluster.start_pool(range(4, cluster.hosts)).env
        )[0]
    links = min(4, reducers * mbit / cluster.mbit)
    return percent_of_link(cluster, seconds) * 24 / (16 + 2 * links)


def slow_pool() -> Iterator[Figure]:
    yield Figure("4 workers, 4 reducers on a quarter of the link", other_links(4, 50), "% of the best", 85)


def fast_pool() -> Iterator[Figure]:
    yield Figure("4 workers, one reducer on four times the link", other_links(1, 800), "% of the best", 85)


def timeline() -> Iterator[Figure]:
    """Eight workers start with a name that stands for nothing. Eight reducers come, and are killed."""
    come_at, go_at, end_at = 12, 50, 64

    def report(start: float, rank: int) -> list[tuple[float, float]]:
        call, seen, now = AllReduce(rank, SIZE), [], torch.zeros(1)
        while float(now) < end_at:
            seconds = call.seconds(1)
            now[0] = time.monotonic() - start
            dist.broadcast(now, 0)
            seen.append((float(now), seconds))
            if rank == 0:
                print(
                    f"  {float(now):5.1f} s {percent_of_link(cluster, seconds):5.1f}% of the link", flush=True
                )
        if len(call.digests) != 1:
            raise HarnessError("the bits have changed")
        return seen

    def change_pool(start: float) -> None:
        wait_until("the time to grow", lambda: time.monotonic() > start + come_at)
        pool = cluster.start_pool(range(8, 16), env=env)
        cluster.name_hosts("pool", range(8, 16))
        print("  eight reducers have started", flush=True)
        wait_until("the time to shrink", lambda: time.monotonic() > start + go_at)
        pool.kill()
        cluster.name_hosts("pool", [])
        print("  all eight are killed", flush=True)

    with Cluster(16, 100) as cluster:
        cluster.name_hosts("pool", [])
        env, start = {"ALLSUM_SERVERS": "pool", "ALLSUM_TOKEN": secrets.token_hex(16)}, time.monotonic()
        operator = threading.Thread(target=change_pool, args=[start])
        operator.start()
        seen = on_hosts(cluster, range(8), "allsum", partial(report, start), env)[0]
        operator.join()
    phases = {
        "With no reducer": (0, come_at),
        "With eight": (come_at + 30, go_at),
        "With none again": (go_at + 4, end_at + 9),
    }
    for what, (first, last) in phases.items():
        seconds = statistics.median(seconds for at, seconds in seen if first < at < last)
        yield Figure(what, percent_of_link(cluster, seconds), "% of the link")
    found_at = min(at for at, seconds in seen if percent_of_link(cluster, seconds) > 85)
    yield Figure("From their start to a call at full speed", found_at - come_at, "s", at_most=30)
