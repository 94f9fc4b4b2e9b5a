#!/usr/bin/env python3
"""Measures the PyTorch backend beside Gloo with several ranks a host, and any pool or none. Needs root."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "speed"))
from figures import describe
from lab_ranks import enter_torch_environment

from support.lab.building import make_parser, prepare, run_main

ROWS = (
    "ddp",
    "hybrid",
    "one-host",
    "one-reducer",
    "preempted",
    "one-name",
    "no-pool",
    "full-pool",
    "slow-pool",
    "fast-pool",
    "timeline",
)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)} (default: all)")
    arguments = parser.parse_args()
    for name in set(arguments.rows) - set(ROWS):
        parser.error(f"{name!r} is none of {', '.join(ROWS)}")
    prepare(arguments, ["allsum", "allsum-server"])
    enter_torch_environment()
    import pool_rows  # it imports torch

    missed = False
    for name in arguments.rows or ROWS:
        for figure in getattr(pool_rows, name.replace("-", "_"))():
            print(describe(figure), flush=True)
            missed = missed or not figure.is_met()
    return int(missed)


if __name__ == "__main__":
    run_main(main)
