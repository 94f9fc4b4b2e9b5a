"""Torch's ranks on the lab's hosts, forked from this process so that torch is imported once."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from support.forked import fork_ranks
from support.lab.cluster import Cluster
from support.paths import REPOSITORY, build

_ports = count(29500)


def enter_torch_environment() -> None:
    """May start this program again, with the interpreter that has torch."""
    made = subprocess.run([REPOSITORY / "scripts/python-env"], stdout=subprocess.PIPE, text=True, check=False)
    if made.returncode != 0:
        sys.exit("could not install torch")
    venv = Path(made.stdout.strip())
    if Path(sys.prefix).resolve() != venv.resolve():
        os.execv(venv / "bin/python", [str(venv / "bin/python"), *sys.argv])
    os.environ.update(
        ALLSUM_PREFIX=str(build.folder),
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="eth0",
        CUDA_VISIBLE_DEVICES="",
        TORCH_CPP_LOG_LEVEL="ERROR",
    )
    sys.path.insert(0, str(REPOSITORY / "client/python"))


def on_hosts(
    cluster: Cluster, hosts: Sequence[int], backend: str, body: Callable[[int], Any], env: Mapping[str, str]
) -> list[Any]:
    """Gives what `body(rank)` returns in a new process group, which has a rank for each of `hosts`."""
    import torch.distributed as dist

    master = {"MASTER_ADDR": cluster.address(hosts[0]), "MASTER_PORT": str(next(_ports))}

    def on_its_host(rank: int) -> Any:
        cluster.enter(hosts[rank])
        os.environ.update({**env, **master}, ALLSUM_STRICT="1")
        dist.init_process_group(backend, rank=rank, world_size=len(hosts))
        result = body(rank)
        dist.barrier()
        dist.destroy_process_group()
        return result

    return fork_ranks(on_its_host, len(hosts), timeout=3600)
