#!/usr/bin/env python3
"""Times a call on GPU buffers against its slowest stage, on the fake CUDA and the lab's links. Needs root.

Each node's GPUs together copy as fast as its link carries, in each direction. Stages that did not overlap
would take three times the slowest.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support.lab.building import at_least, make_parser, prepare, run_main
from support.lab.cluster import Cluster
from support.paths import build
from support.processes import finish

NODES = 2
STAGES = ("copy_to_host", "link", "copy_from_host")
TARGET = 1.2


def measure(gpus: int, mbit: int, mib: int) -> dict[str, float]:
    with Cluster(hosts=2 * NODES, mbit=mbit) as cluster:
        pool = cluster.start_pool(hosts=range(NODES, 2 * NODES))
        job = {
            "ALLSUM_JOB": "overlap",
            "WORLD_SIZE": str(NODES * gpus),
            "FAKE_CUDA_COPY_RATE": str(mbit * 1e6 / 8 / gpus),
            **pool.env,
        }
        ranks = [
            cluster.start(
                rank // gpus,
                [build.folder / "fake_cuda" / "bin" / "cuda-check", "time", mib << 20],
                {
                    "RANK": str(rank),
                    "LOCAL_RANK": str(rank % gpus),
                    "NCCL_HOSTID": f"node-{rank // gpus}",
                    **job,
                },
            )
            for rank in range(NODES * gpus)
        ]
        seconds: dict[str, float] = json.loads(finish(ranks)[0])
        return seconds


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--gpus", type=at_least(1), nargs="+", default=[1, 2, 4], help="in each of the two nodes"
    )
    parser.add_argument("--mbit", type=at_least(1), default=1000, help="each link's rate")
    parser.add_argument("--mib", type=at_least(1), default=256, help="the call's size")
    options = parser.parse_args()
    prepare(options, ["allsum-server", "cuda-check-on-fake-cuda"])

    print("GPUs a node   to host (s)   link (s)   from host (s)   call (s)   call / slowest")
    worst = 0.0
    for gpus in options.gpus:
        seconds = measure(gpus, options.mbit, options.mib)
        to_host, link, from_host = (seconds[stage] for stage in STAGES)
        ratio = seconds["call"] / max(to_host, link, from_host)
        worst = max(worst, ratio)
        print(
            f"{gpus:11} {to_host:13.3f} {link:10.3f} {from_host:15.3f} {seconds['call']:10.3f} {ratio:16.3f}",
            flush=True,
        )
    print(f"target: at most {TARGET}; {'met' if worst <= TARGET else 'MISSED'}")
    return 0 if worst <= TARGET else 1


if __name__ == "__main__":
    run_main(main)
