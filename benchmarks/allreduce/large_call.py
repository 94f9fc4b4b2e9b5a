#!/usr/bin/env python3
"""Checks every element of single calls above 4 GiB, and reports the reducer's peak memory.

Two workers and one reducer on loopback. It needs 9 GiB of free memory and no root.
"""

import argparse
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "lab"))
from building import build
from cluster import LabError, Process, exit_on_signal

SIZE = (4 << 30) + (64 << 20) + 4  # of 1-byte elements, that is a count past 2^32
LIMIT_MIB = 256


def run(programs: Path, reducer: Process, env: dict[str, str], datatype: str) -> bool:
    reducer.wait_for_output("listening on ")
    address = re.findall(r"listening on (\S+)", reducer.err())[0]
    command = [str(programs / "allsum"), "bench", "--servers", address, "--workers", "2"]
    command += ["--in-place", "--json"]
    command += ["--sizes", str(SIZE), "-d", datatype, "-n", "1", "-w", "0"]
    bench = subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=1800, check=False)
    if not bench.stdout:
        return False
    report = json.loads(bench.stdout)
    row, peak = report["results"][0], reducer.memory_mib()
    print(
        f"{datatype}: {row['size']:,} bytes, {row['count']:,} elements, {report['wrong']} wrong; "
        f"the workers sent {report['reducers'][0]['bytes_sent']:,} bytes in one call, "
        f"and the reducer peaked at {peak:.1f} MiB (limit {LIMIT_MIB})",
        flush=True,
    )
    return bench.returncode == 0 and peak < LIMIT_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datatypes", nargs="*", default=["float", "uint8"], help="default: float uint8")
    datatypes = parser.parse_args().datatypes
    programs = build(["allsum-cli"])
    signal.signal(signal.SIGTERM, exit_on_signal)
    env = {**os.environ, "ALLSUM_TOKEN": secrets.token_hex(16), "ALLSUM_TOKEN_FILE": ""}
    with tempfile.TemporaryDirectory() as folder:
        command = [str(programs / "allsum-server"), "--listen", "127.0.0.1:0"]
        reducer = Process("allsum-server", command, env, Path(folder) / "reducer")
        try:
            passed = [run(programs, reducer, env, datatype) for datatype in datatypes]
        except LabError as error:
            sys.exit(str(error))
        finally:
            reducer.kill()
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
