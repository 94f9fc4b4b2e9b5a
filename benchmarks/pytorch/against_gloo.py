#!/usr/bin/env python3
"""Times a small BERT under DDP, and FSDP's two collectives, on allsum and Gloo in the lab. Needs root."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lab"))
from building import REPOSITORY, build
from cluster import Cluster, LabError, require_lab
from forked import RankFailed

PARTS = ("ddp", "half", "kill", "duplex")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--workers", type=int, default=8, help="default 8")
    add("--reducers", type=int, help="default: as many as workers")
    add("--mbit", type=int, default=100, help="each host's link (default 100)")
    add("--steps", type=int, default=10, help="timed steps of each run (default 10)")
    add("--build", type=Path, help="take the binaries from this build folder and build nothing")
    arguments = parser.parse_args()
    if arguments.reducers is None:
        arguments.reducers = arguments.workers
    for name, least in {"workers": 2, "reducers": 2, "mbit": 1, "steps": 2}.items():
        if getattr(arguments, name) < least:
            parser.error(f"--{name} must be at least {least}")
    return arguments


def move_to_the_tests_python() -> None:
    made = subprocess.run([REPOSITORY / "scripts/python-env"], stdout=subprocess.PIPE, text=True, check=False)
    if made.returncode != 0:
        sys.exit("could not install torch")
    venv = Path(made.stdout.strip())
    if Path(sys.prefix).resolve() != venv.resolve():
        os.execv(venv / "bin/python", [str(venv / "bin/python"), *sys.argv])


def main() -> None:
    arguments = parse_arguments()
    require_lab()
    move_to_the_tests_python()
    prefix = (arguments.build or build(["allsum", "allsum-server"]).parent).resolve()
    os.environ.update(
        ALLSUM_PREFIX=str(prefix), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="eth0", CUDA_VISIBLE_DEVICES=""
    )
    sys.path.insert(0, str(REPOSITORY / "client/python"))
    from experiments import Experiments  # only now is there a torch to import

    print(f"{arguments.workers} workers, {arguments.reducers} reducers, {arguments.mbit} Mbit/s links")
    try:
        with Cluster(arguments.workers + arguments.reducers, arguments.mbit) as cluster:
            experiments = Experiments(
                cluster, prefix / "bin/allsum-server", arguments.workers, arguments.steps
            )
            for part in arguments.parts:
                getattr(experiments, part)()
    except (LabError, RankFailed) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
