#!/usr/bin/env python3
"""Times an in-place fp32 all-reduce by allsum, a bare star, Gloo and Open MPI in the lab. Needs root."""

import argparse
import json
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from contenders import CONTENDERS, Race

from support.lab.building import at_least, make_parser, prepare, run_main
from support.lab.cluster import Cluster

DEFAULT_CONTENDERS = "allsum,star,gloo-ring,gloo-ring-chunked,mpi-ring,mpi-default"

Times = dict[int, dict[str, float]]  # seconds, by size and contender


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+) *([kmg]?)i?b?", text.strip().lower())
    value = int(match[1]) * 1024 ** ["", "k", "m", "g"].index(match[2]) if match else 0
    if value == 0 or value % 4 or value > 1 << 30:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a multiple of 4 bytes up to 1G, such as 4, 64K or 16M"
        )
    return value


def sizes(text: str) -> list[int]:
    return list(dict.fromkeys(size(part) for part in text.split(",")))


def contenders(text: str) -> list[str]:
    chosen = []
    for word in map(str.strip, text.split(",")):
        matches = [name for name in CONTENDERS if word in ("all", name, name.split("-")[0])]
        if not matches:
            raise argparse.ArgumentTypeError(f"{word!r} is none of {', '.join(CONTENDERS)}, gloo, mpi or all")
        chosen += matches
    return list(dict.fromkeys(chosen))


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--workers", type=at_least(2), default=8, help="default 8")
    add("--reducers", type=at_least(1), help="default: as many as workers")
    add("--mbit", type=at_least(0), default=100, help="each host's link; 0 is unlimited (default 100)")
    add("--delay-us", type=at_least(0), default=0, help="one way, between any two hosts (default 0)")
    add("--sizes", type=sizes, default="16M", help="between commas (default 16M)")
    add("--calls", type=at_least(1), help="timed calls a size (default: about a second's worth, 3 to 60)")
    add(
        "--contenders",
        type=contenders,
        default=DEFAULT_CONTENDERS,
        help=f"of {', '.join(CONTENDERS)}; or gloo, mpi, all (default {DEFAULT_CONTENDERS})",
    )
    add("--star-chunk", type=size, help="the bare star's chunk (default: from the link and the delay)")
    add("--star-window", type=at_least(1), help="its chunks in flight on each connection (likewise)")
    add("--json", action="store_true", help="print JSON in place of the table")
    arguments = parser.parse_args()
    arguments.reducers = arguments.reducers or arguments.workers
    return arguments


def link_seconds(size_bytes: int, mbit: int) -> float:
    return size_bytes * 8 / (mbit * 1e6)


def make_steps(arguments: argparse.Namespace) -> str:
    def calls(size_bytes: int) -> int:
        seconds = link_seconds(size_bytes, arguments.mbit or 10_000) + 2e-6 * int(arguments.delay_us)
        return int(arguments.calls or min(max(int(1 / seconds), 3), 60))

    return ",".join(f"{size_bytes}x{calls(size_bytes)}" for size_bytes in arguments.sizes)


def measure(arguments: argparse.Namespace) -> Times:
    """A contender's time is that of its slowest rank."""
    times: Times = {size_bytes: {} for size_bytes in arguments.sizes}
    hosts = arguments.workers + arguments.reducers
    with Cluster(hosts, arguments.mbit, arguments.delay_us) as cluster:
        workers, reducers = range(arguments.workers), range(arguments.workers, hosts)
        steps = make_steps(arguments)
        race = Race(cluster, workers, reducers, steps, arguments.star_chunk, arguments.star_window)
        for name in arguments.contenders:
            print(f"running {name}", file=sys.stderr)
            for size_bytes, seconds in race.time(name).items():
                times[size_bytes][name] = seconds
    return times


def print_table(arguments: argparse.Namespace, times: Times) -> None:
    links = f"{arguments.mbit} Mbit/s" if arguments.mbit else "unlimited"
    print(
        f"{arguments.workers} workers, {arguments.reducers} reducers, {links} links, "
        f"{arguments.delay_us / 1000:g} ms between hosts"
    )
    print(f"{'bytes':>10}  {'contender':<23}{'ms':>11}{'% of link':>11}{'time / allsum':>15}")
    for size_bytes, row in times.items():
        for name, seconds in row.items():
            share = (
                f"{100 * link_seconds(size_bytes, arguments.mbit) / seconds:.1f}" if arguments.mbit else "-"
            )
            ratio = f"{seconds / row['allsum']:.2f}" if "allsum" in row else "-"
            print(f"{size_bytes:>10}  {name:<23}{seconds * 1000:>11.3f}{share:>11}{ratio:>15}")


def main() -> None:
    arguments = parse_arguments()
    chosen = [CONTENDERS[name] for name in arguments.contenders]
    prepare(
        arguments,
        sorted({target for contender in chosen for target in contender.targets}),
        sorted({packages for contender in chosen for packages in contender.package_lists}),
    )
    times = measure(arguments)
    if arguments.json:
        shape = {name: getattr(arguments, name) for name in ("workers", "reducers", "mbit", "delay_us")}
        results = [{"bytes": size_bytes, "seconds": row} for size_bytes, row in times.items()]
        print(json.dumps({**shape, "results": results}, indent=2))
    else:
        print_table(arguments, times)


if __name__ == "__main__":
    run_main(main)
