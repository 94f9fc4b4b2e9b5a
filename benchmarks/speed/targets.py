#!/usr/bin/env python3
"""Measures allsum against its speed targets in the lab, and exits 1 if it misses any. Needs root."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lab"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "allreduce"))
from building import build
from charts import draw_charts
from cluster import LabError, require_lab
from contenders import CONTENDERS
from rows import ROWS, Figure, Session


def describe(figure: Figure) -> str:
    line = f"{figure.what:<56}{figure.value:>8.{1 if figure.value >= 20 else 2}f} {figure.unit:<22}"
    if not (figure.at_least or figure.at_most):
        return line.rstrip()
    target = f"at least {figure.at_least:g}" if figure.at_least else f"at most {figure.at_most:g}"
    return f"{line}{target:<14}{'met' if figure.is_met() else 'MISSED'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--charts", type=Path, help="draw the rows `link` and `sizes` in this folder")
    parser.add_argument("--programs", type=Path, help="take the programs from this folder; build nothing")
    arguments = parser.parse_args()
    for name in set(arguments.rows) - set(ROWS):
        parser.error(f"{name!r} is none of {', '.join(ROWS)}")
    require_lab()
    targets = {"speed_workload", *(target for each in CONTENDERS.values() for target in each.targets)}
    programs = arguments.programs or build(sorted(targets), ["gloo_packages", "mpi_packages"])

    session, missed = Session(programs.resolve()), False
    try:
        for name in arguments.rows or ROWS:
            for figure in ROWS[name](session):
                print(describe(figure), flush=True)
                missed = missed or not figure.is_met()
    except LabError as error:
        sys.exit(str(error))
    finally:
        if arguments.charts:
            draw_charts(session, arguments.charts)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
