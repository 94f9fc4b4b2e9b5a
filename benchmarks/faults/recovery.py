#!/usr/bin/env python3
"""Times each fault in the lab, under checked calls. Fails on a wrong bit, a wrong error or a missed limit.

A step is one to three calls in place, and a small one that follows them.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from signal import SIGCONT, SIGSTOP, SIGTERM, SIGUSR2
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support.lab.building import at_least, make_parser, prepare, run_main
from support.lab.cluster import Cluster
from support.lab.harness import Job, Report, expect, failure_times, reports
from support.processes import finish

WORKERS = 4
REDUCERS = 3
VICTIM = 2  # a rank, or a reducer's place
STOP_SECONDS = 10
OUTAGE_SECONDS = 7


def no_fault(job: Job) -> float:
    time.sleep(1)
    return job.expect_recovery(REDUCERS, failovers=0)


def kill_reducer(job: Job) -> float:
    job.reducers[VICTIM].kill()
    return job.expect_recovery(REDUCERS - 1)


def terminate_reducer(job: Job) -> float:
    job.reducers[VICTIM].popen.send_signal(SIGTERM)
    finish([job.reducers[VICTIM]], 60)
    return job.expect_recovery(REDUCERS - 1)


def restart_reducer(job: Job) -> float:
    job.reducers[VICTIM].kill()
    job.wait_for_reducers(REDUCERS - 1)
    job.restart_reducer(VICTIM)
    return job.expect_recovery(REDUCERS)


def kill_two_reducers(job: Job) -> float:
    job.reducers[VICTIM].kill()
    time.sleep(0.002)
    job.reducers[0].kill()
    return job.expect_recovery(REDUCERS - 2, failovers=2)


def freeze_reducer(job: Job) -> float:
    job.reducers[VICTIM].popen.send_signal(SIGSTOP)
    return job.expect_recovery(REDUCERS - 1)


def cut_reducer(job: Job) -> float:
    job.cluster.cut(job.reducer_hosts[VICTIM])
    return job.expect_recovery(REDUCERS - 1)


def cut_one_path(job: Job) -> float:
    job.cluster.cut(job.reducer_hosts[VICTIM], job.worker_hosts[1])
    return job.expect_recovery(REDUCERS - 1)


def kill_worker(job: Job) -> float:
    start = time.monotonic()
    job.workers[VICTIM].kill()
    return job.expect_loss(VICTIM) - start


def stop_worker(job: Job) -> float:
    job.workers[VICTIM].popen.send_signal(SIGSTOP)
    time.sleep(STOP_SECONDS)
    job.workers[VICTIM].popen.send_signal(SIGCONT)
    expect(f"rank {VICTIM}, whose process seems" in job.workers[0].err(), "a warning", job.workers[0])
    return job.expect_recovery(REDUCERS, failovers=0) - STOP_SECONDS


def interrupt_worker(job: Job) -> float:
    job.cluster.cut(job.worker_hosts[VICTIM])
    time.sleep(OUTAGE_SECONDS)
    job.cluster.mend(job.worker_hosts[VICTIM])
    job.wait_for_reducers(REDUCERS)
    job.stop()
    expect("is out of use" not in job.workers[0].err(), "no reducer to be blamed", job.workers[0])
    return job.longest_step() - OUTAGE_SECONDS


def cut_worker(job: Job) -> float:
    start = time.monotonic()
    job.cluster.cut(job.worker_hosts[VICTIM])
    return job.expect_loss(VICTIM) - start


def abort(job: Job) -> float:
    for reducer in job.reducers:
        reducer.popen.send_signal(SIGSTOP)
    time.sleep(0.3)
    worker = job.workers[VICTIM]
    start = time.monotonic()
    worker.popen.send_signal(SIGUSR2)
    times = failure_times(worker)
    expect("was aborted" in worker.err(), "an abort", worker)
    return max(times["failed_at"], times["aborted_at"]) - start


class Fault(NamedTuple):
    run: Callable[[Job], float]
    name: str
    measure: str
    limit: float  # seconds, with the default silence limits


PAUSE, ERROR = "longest step", "until the last error"
FAULTS = [
    Fault(no_fault, "None", PAUSE, 1),
    Fault(kill_reducer, "Reducer killed", PAUSE, 1),
    Fault(kill_two_reducers, "Two killed, 2 ms apart", PAUSE, 1),
    Fault(terminate_reducer, "Reducer gets SIGTERM", PAUSE, 1),
    Fault(restart_reducer, "Reducer killed, then taken back", PAUSE, 1),
    Fault(freeze_reducer, "Reducer frozen", PAUSE, 7),
    Fault(cut_reducer, "Reducer cut off from all", PAUSE, 7),
    Fault(cut_one_path, "Reducer cut off from one worker", PAUSE, 7),
    Fault(stop_worker, f"Worker stopped for {STOP_SECONDS} s", "longest step, less that", 1),
    Fault(interrupt_worker, f"Worker cut off for {OUTAGE_SECONDS} s", "longest step, less that", 4),
    Fault(kill_worker, "Worker killed", ERROR, 2),
    Fault(cut_worker, "Worker cut off", ERROR, 62),
    Fault(abort, "Abort, with the pool frozen", "until both return", 1),
]


COUNTERS = ("failovers", "rejoins", "chunks_replayed", "partial_chunks_dropped")


def main() -> int:
    arguments = make_parser(__doc__)
    arguments.add_argument("--runs", type=at_least(1), default=3, help="of each fault, each with a new job")
    arguments.add_argument("--mbit", type=int, default=200, help="the rate of each link")
    arguments.add_argument("--encrypt", action="store_true")
    options = arguments.parse_args()
    prepare(options, ["allsum-server", "checked-worker"])
    env = {
        "ALLSUM_TIMEOUT": "30m",
        "ALLSUM_SILENCE": "",
        "ALLSUM_HOST_SILENCE": "",
        "ALLSUM_ENCRYPT": str(int(options.encrypt)),
    }

    print(
        f"{'fault':34}{'seconds':24}{'median':>8}{'worst':>8}{'limit':>7}  over all ranks and runs:",
        *COUNTERS,
    )
    within_limits = True
    for fault in FAULTS:
        times = []
        last_reports: list[Report] = []
        for _ in range(options.runs):
            with Cluster(WORKERS + REDUCERS, options.mbit) as cluster:
                job = Job(cluster, WORKERS, REDUCERS, env).start()
                times.append(fault.run(job))
                last_reports += [reports(worker)[-1] for worker in job.workers]
        missed = max(times) >= fault.limit
        within_limits &= not missed
        figures = f"{median(times):8.3f}{max(times):8.3f}{fault.limit:7}"
        if fault.measure.startswith(PAUSE):
            figures += "".join(f"{sum(report[name] for report in last_reports):6.0f}" for name in COUNTERS)
        print(f"{fault.name:34}{fault.measure:24}{figures}{'  MISSED' * missed}", flush=True)
    return 0 if within_limits else 1


if __name__ == "__main__":
    run_main(main)
