"""The built-in machine types, and what the job that `allsum plan` emits for one asks for."""

import csv
import json
import re
import subprocess
from dataclasses import dataclass
from typing import Any

from support.paths import build


@dataclass(frozen=True)
class PlannedJob:
    workers: int
    ranks: int  # on each worker
    reducers: int
    settings: tuple[tuple[str, str], ...]  # the variables that the plan adds


def _plan(flags: str) -> str:
    command = [str(build.program("allsum")), "plan", *flags.split()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def built_in_types() -> list[dict[str, str]]:
    return list(csv.DictReader(line for line in _plan("--list-machines").splitlines() if line[0] != "#"))


def slurm_job(flags: str) -> PlannedJob:
    script = _plan(f"{flags} --emit slurm")
    workers, *pool = map(int, re.findall(r"^#SBATCH .*--nodes=(\d+)", script, re.M))
    ranks = int(re.findall(r"^#SBATCH .*--ntasks-per-node=(\d+)", script, re.M)[0])
    settings = re.findall(r"^export (\w+)=([\w.-]+)$", script, re.M)
    return PlannedJob(workers, ranks, sum(pool), tuple(settings))


def priced_and_emitted(flags: str) -> tuple[dict[str, Any], PlannedJob]:
    return json.loads(_plan(f"{flags} --json")), slurm_job(flags)
