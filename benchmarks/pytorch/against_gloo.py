#!/usr/bin/env python3
"""Times BERT under DDP, FSDP's collectives and a tiny call, on allsum and Gloo in the lab. Needs root."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from lab_ranks import enter_torch_environment

from support.lab.building import at_least, make_parser, prepare, run_main
from support.lab.cluster import Cluster

PARTS = ("ddp", "narrow", "kill", "duplex", "latency")


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--workers", type=at_least(2), default=8, help="default 8")
    add("--reducers", type=at_least(2), help="default: as many as workers")
    add("--mbit", type=at_least(1), default=100, help="each host's link (default 100)")
    add("--steps", type=at_least(2), default=10, help="timed steps of each run (default 10)")
    arguments = parser.parse_args()
    arguments.reducers = arguments.reducers or arguments.workers
    return arguments


def main() -> None:
    arguments = parse_arguments()
    prepare(arguments, ["allsum", "allsum-server"])
    enter_torch_environment()
    from experiments import Experiments  # it imports torch

    print(f"{arguments.workers} workers, {arguments.reducers} reducers, {arguments.mbit} Mbit/s links")
    with Cluster(arguments.workers + arguments.reducers, arguments.mbit) as cluster:
        experiments = Experiments(cluster, arguments.workers, arguments.steps)
        for part in arguments.parts:
            getattr(experiments, part)()


if __name__ == "__main__":
    run_main(main)
