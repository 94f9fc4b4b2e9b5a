"""For every built-in type, a program on NCCL takes the route that the plan priced.

The emitted job goes before `allsum run`, the plugin's tuner and its vote, under the fake NCCL. The lab's
links have the proportions of the real ones. Types that give the same question share one run.
tests/python/test_planned_routes.py does the same for the PyTorch backend.
"""

import functools
import math

import pytest

from support.lab.cluster import Cluster
from support.lab.harness import Loopback, start_nccl_ranks
from support.paths import build
from support.planned_job import built_in_types, priced_and_emitted
from support.processes import finish

WORKERS = 4
ADD_CARD = "ip link add eth1 type veth peer name end1 && ip addr add 198.19.0.1/24 dev eth1 && "
ADD_CARD += (
    "ip link set eth1 up && ip link set end1 up && until ip link show eth1 | grep -q 'state UP'; do :; done"
)


def under_run(*command, has_pool=True):
    return [build.program("allsum"), "run", *([] if has_pool else ["--reducers", "0"]), "--", *command]


@functools.cache
def loads_the_plugin(settings):
    with Loopback(1) as host:
        return "NCCL_NET=allsum" in host.run(0, under_run("env"), dict(settings)).split()


@functools.cache
def may_have_collnet(nodes, gpus):
    """NCCL alone decides this. Given none, the tuner names the cause if the shape is to blame."""
    with Loopback(1) as host:
        env = host.start_pool([0]).env | {"DRIVER_NO_COLLNET": "1"}
        command = under_run(build.program("nccl-driver"), "plan", 28, nodes, gpus, "25M", 1)
        (rank,), _ = start_nccl_ranks(host, command, [0], env | {"WORLD_SIZE": "1"})
        finish([rank])
        return "GPUs a node" not in rank.err()


@functools.cache
def votes_for_the_pool(workers, pool_links, has_several_cards, settings):
    """One host stands for the pool, with the rate of `pool_links` workers."""
    # Slow links keep busy processors from spoiling a full pool's race. A lost race takes long on them.
    mbit = 40 if pool_links == workers else 400
    with Cluster(workers + 1, mbit) as cluster:
        env = dict(settings)
        if pool_links:
            env |= cluster.start_pool([workers]).env
            cluster.set_rate(workers, pool_links * mbit)
        for host in range(workers if has_several_cards else 0):
            cluster.run(host, ["sh", "-c", ADD_CARD])
        command = under_run(build.program("nccl-driver"), "either-way", has_pool=bool(pool_links))
        (route,) = set(finish(start_nccl_ranks(cluster, command, range(workers), env)[0]))
        return route == "reducers\n"


def takes_the_pool(machine, priced, job, settings):
    gpus_in_group = 1 if priced["parallelism"] == "hybrid" else job.ranks
    pool_links = math.floor(min(job.reducers * priced["reducer_gbps"] / float(machine["gbps"]), job.workers))
    return (
        loads_the_plugin(settings)
        and may_have_collnet(job.workers, gpus_in_group)
        and votes_for_the_pool(job.workers, pool_links, bool(machine["ring_gbps"]), settings)
    )


def check(machine, flags):
    priced, job = priced_and_emitted(f"--worker-type {machine['name']} --model llama-1b {flags}")
    assert (priced["job"]["backend"], priced["job"]["reducers"]) == ("nccl", job.reducers)
    is_pool_priced = priced["job"]["kind"] != "ring"
    assert takes_the_pool(machine, priced, job, job.settings) == is_pool_priced, machine["name"]
    if machine["fabric"] and not is_pool_priced:
        assert not loads_the_plugin(job.settings), "the ring was priced on the fabric, and would run on TCP"
        if job.reducers:
            assert not takes_the_pool(machine, priced, job, ()), (
                "the plan passed over a pool that would serve"
            )
    return is_pool_priced


@pytest.mark.parametrize("flags", ["", "--parallelism hybrid", "--reducers 128"])
def test_every_built_in_type(flags):
    with_pool = {
        machine["name"] for machine in built_in_types() if check(machine, f"--workers {WORKERS} {flags}")
    }
    assert {"a2-highgpu-8g", "a3-highgpu-4g", "g5.48xlarge"} <= with_pool
    assert not {"a3-highgpu-8g", "p4d.24xlarge"} & with_pool
    assert ("a2-megagpu-16g" in with_pool) == ("hybrid" in flags)


@pytest.mark.parametrize(
    "flags", ["--workers 2 --reducers 7", f"--workers {WORKERS} --reducers 4 --no-own-reducers"]
)
def test_a_pool_that_the_plugin_turns_down(flags):
    assert not check(
        next(machine for machine in built_in_types() if machine["name"] == "a2-highgpu-8g"), flags
    )
