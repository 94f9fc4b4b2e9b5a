#!/usr/bin/env python3
"""Measures allsum against its speed targets in the lab, and exits 1 if it misses any. Needs root."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "allreduce"))
import fast_rows
import link_rows
import rough_rows
import wire_rows
from contenders import CONTENDERS
from figures import Session, describe

from support.lab.building import make_parser, prepare, run_main
from support.paths import REPOSITORY

ROWS = {
    row.__name__.replace("_", "-"): row
    for row in (*link_rows.ROWS, *fast_rows.ROWS, *rough_rows.ROWS, *wire_rows.ROWS)
}


def draw_charts(session: Session, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, figures in dataclasses.asdict(session).items():
        if figures:
            (folder / f"{name}.json").write_text(json.dumps(figures) + "\n")
    script = Path(__file__).with_name("charts.py")
    subprocess.run([REPOSITORY / "scripts/python-env", "tools", "python", script, folder], check=True)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--charts", type=Path, help="draw the rows `link` and `sizes` in this folder")
    arguments = parser.parse_args()
    for name in set(arguments.rows) - set(ROWS):
        parser.error(f"{name!r} is none of {', '.join(ROWS)}")
    targets = {
        "speed_workload",
        "wire_workload",
        *(target for each in CONTENDERS.values() for target in each.targets),
    }
    prepare(arguments, sorted(targets), ["gloo_packages", "mpi_packages"])

    session, missed = Session(), False
    try:
        for name in arguments.rows or ROWS:
            for figure in ROWS[name](session):
                print(describe(figure), flush=True)
                missed = missed or not figure.is_met()
    finally:
        if arguments.charts:
            draw_charts(session, arguments.charts)
    return int(missed)


if __name__ == "__main__":
    run_main(main)
