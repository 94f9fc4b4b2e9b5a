#!/usr/bin/env python3
"""Compares a pretrained model's fine-tuning on the exact and the int8 wire, in the lab. Needs root."""

import argparse
import json
import os
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from lab_ranks import enter_torch_environment, on_hosts

from support.lab.building import at_least, make_parser, prepare, run_main
from support.lab.cluster import Cluster
from support.processes import HarnessError

if TYPE_CHECKING:
    from masked_lm import Run

# Each run's ALLSUM_WIRE, and whether it has the hook, which needs no such setting.
RUNS = {"exact": ("exact", False), "int8": ("int8", False), "int8, error feedback": ("exact", True)}
MOST_GAP, LEAST_FALL, INT8_SHARE = 0.01, 0.25, 34 / 128


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--workers", type=at_least(2), default=4, help="default 4")
    add("--steps", type=at_least(1), default=300, help="default 300")
    add("--charts", type=Path, metavar="FOLDER", help="leave the losses there, for convergence_chart.py")
    return parser.parse_args()


def judge(runs: dict[str, list["Run"]], steps: int) -> None:
    exact, faults = runs["exact"], []
    print(f"\n{'':<22}{'held-out loss':>14}{'at the end':>12}{'to exact':>10}{'bytes':>8}")
    for name, ranks in runs.items():
        first, last = ranks[0].held_out[0], ranks[0].held_out[steps]
        gap = last / exact[0].held_out[steps] - 1
        share = sum(rank.bytes_sent for rank in ranks) / sum(rank.bytes_sent for rank in exact)
        print(f"{name:<22}{first:14.4f}{last:12.4f}{gap:+10.3%}{share:8.4f}")
        checks = {
            f"the held-out loss is not within {MOST_GAP:.0%} of the exact wire's": abs(gap) <= MOST_GAP,
            f"the held-out loss did not fall by {LEAST_FALL:.0%}": last <= (1 - LEAST_FALL) * first,
            "the bytes are not those of the int8 wire": ranks is exact or abs(share / INT8_SHARE - 1) < 0.01,
            "the ranks' weights differ": len({rank.weights_digest for rank in ranks}) == 1,
        }
        faults += [f"{name}: {fault}" for fault, holds in checks.items() if not holds]
    if faults:
        raise HarnessError("; ".join(faults))


def curves(ranks: list["Run"]) -> dict[str, object]:
    training = [statistics.mean(step) for step in zip(*(rank.losses for rank in ranks), strict=True)]
    held_out = {step: round(loss, 4) for step, loss in ranks[0].held_out.items()}
    return {"training": [round(loss, 3) for loss in training], "held_out": held_out}


def main() -> None:
    arguments = parse_arguments()
    prepare(arguments, ["allsum", "allsum-server"])
    enter_torch_environment()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive the fork
    import masked_lm  # it imports torch

    import allsum

    allsum.register()
    # The lab's hosts cannot reach the model's hub, so the ranks inherit these.
    text = masked_lm.read_text()
    model = masked_lm.make_model(text)
    workers, steps, runs = arguments.workers, arguments.steps, {}
    print(f"{workers} workers, {len(text.training)} rows to train on and {len(text.held_out)} held out")
    with Cluster(workers + 2) as cluster:
        pool = cluster.start_pool(range(workers, cluster.hosts))
        for name, (wire, hooked) in RUNS.items():
            print(name, flush=True)
            body = partial(masked_lm.fine_tune, model=model, text=text, steps=steps, has_feedback=hooked)
            runs[name] = on_hosts(cluster, range(workers), "allsum", body, {**pool.env, "ALLSUM_WIRE": wire})
    if arguments.charts:
        figures = {name: curves(ranks) for name, ranks in runs.items()}
        (arguments.charts / "convergence.json").write_text(json.dumps(figures) + "\n")
    judge(runs, steps)


if __name__ == "__main__":
    run_main(main)
