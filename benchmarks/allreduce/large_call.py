#!/usr/bin/env python3
"""Checks every element of single calls above 4 GiB, and reports the reducer's peak memory.

Two workers and one reducer on loopback. It needs 9 GiB of free memory and no root.
"""

import json
import secrets
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support.lab.building import make_parser, prepare, run_main
from support.paths import build
from support.processes import Command, Pool, Processes, finish

SIZE = (4 << 30) + (64 << 20) + 4  # of 1-byte elements, that is a count past 2^32
LIMIT_MIB = 256


def run(processes: Processes, pool: Pool, datatype: str) -> bool:
    flags: Command = ["--workers", 2, "--in-place", "--sizes", SIZE, "-d", datatype, "-n", 1, "-w", 0]
    bench = processes.start([build.program("allsum"), "bench", "--json", *flags], pool.env)
    report = json.loads(finish([bench], timeout=1800)[0])
    row, peak = report["results"][0], pool.reducers[0].memory_mib()
    print(
        f"{datatype}: {row['size']:,} bytes, {row['count']:,} elements, {report['wrong']} wrong; "
        f"the workers sent {report['reducers'][0]['bytes_sent']:,} bytes in one call, "
        f"and the reducer peaked at {peak:.1f} MiB (limit {LIMIT_MIB})",
        flush=True,
    )
    return peak < LIMIT_MIB


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("datatypes", nargs="*", default=["float", "uint8"], help="default: float uint8")
    options = parser.parse_args()
    prepare(options, ["allsum-cli"], lab=False)
    env = {"ALLSUM_TOKEN": secrets.token_hex(16), "ALLSUM_TOKEN_FILE": ""}
    with Processes() as processes:
        pool = Pool.of([processes.start_reducer((), env)], env)
        passed = [run(processes, pool, datatype) for datatype in options.datatypes]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    run_main(main)
