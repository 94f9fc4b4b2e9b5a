#!/usr/bin/env python3
"""Times the NCCL plugin's tables, driven as NCCL drives them, and judges them against their targets.

Needs root, for the lab. docs/performance.md has the method.
"""

import re
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support.lab.building import make_parser, prepare, run_main
from support.lab.cluster import Cluster
from support.lab.harness import start_nccl_ranks
from support.paths import build
from support.processes import Command, Process, finish

MIB = 1 << 20
RING_RANKS = 3
FLOW_MBIT = 300
FAST_SOCKET = {"ALLSUM_NET_SOCKETS": "4", "ALLSUM_NET_THREADS": "4"}
# The same transport behaving as NCCL's own sockets: even split, round robin, a thread hop, a separate length.
BASELINE = FAST_SOCKET | {
    "ALLSUM_NET_BALANCE": "off",
    "ALLSUM_NET_ZERO_COPY_BYTES": "0",
    "ALLSUM_NET_DIRECT_BYTES": "0",
    "ALLSUM_NET_INLINE": "off",
    "ALLSUM_NET_BUSY_POLL": "0",
}


class Bench:
    def __init__(self, sizes: list[int], congestion: str | None) -> None:
        self.sizes, self.congestion = sizes, congestion
        self.missed = False

    def judge(self, figure: str, met: bool) -> str:
        self.missed |= not met
        return figure if met else f"{figure} (MISSED)"

    def start(
        self, cluster: Cluster, hosts: list[int], scenario: list[str | int], env: dict[str, str]
    ) -> tuple[list[Process], Path]:
        command: Command = [build.program("nccl-bench"), *scenario]
        return start_nccl_ranks(cluster, command, hosts, {"NCCL_SOCKET_IFNAME": "eth0", **env})

    def ring_seconds(self, flows: list[float], settings: dict[str, str]) -> list[float]:
        """Holds each data socket of each rank to its rate, outside the plugin, once its port is known."""
        with Cluster(RING_RANKS) as cluster:
            if self.congestion:
                for host in range(RING_RANKS):
                    route = ["198.18.0.0/16", "dev", "eth0", "congctl", self.congestion]
                    cluster.run(host, ["ip", "route", "replace", *route])
            ranks, folder = self.start(
                cluster, [*range(RING_RANKS)], ["ring", 16 * MIB, *self.sizes], settings
            )
            for host, rank in enumerate(ranks):
                rank.wait_for_output("data_ports=")
                ports = re.findall(r"data_ports=(\S+)", rank.err())[0].split(",")
                rules = ["qdisc add dev eth0 root handle 1: htb"]
                for number, (port, mbit) in enumerate(zip(ports, flows, strict=True), start=1):
                    rules += [
                        f"class add dev eth0 parent 1: classid 1:{number} htb rate {mbit}mbit"
                        " burst 128k cburst 128k quantum 65536",
                        f"filter add dev eth0 parent 1: protocol ip u32 match ip sport {port} 0xffff"
                        f" flowid 1:{number}",
                    ]
                (folder / "rules").write_text("\n".join(rules) + "\n")
                cluster.run(host, ["tc", "-batch", folder / "rules"])
            (folder / "shaped").touch()
            return slowest(finish(ranks))

    def ring(self, flows: list[float], least_ratio: float, least_share: float) -> None:
        print(f"Ring all-reduce, {RING_RANKS} nodes, flows of {', '.join(f'{f:g}' for f in flows)} Mbit/s")
        ours, theirs = self.ring_seconds(flows, FAST_SOCKET), self.ring_seconds(flows, BASELINE)
        for size, fast, base in zip(self.sizes, ours, theirs, strict=True):
            mbit = size * 8e-6 * 2 * (RING_RANKS - 1) / RING_RANKS
            share = mbit / fast / sum(flows)
            print(
                f"  {size // MIB:5} MiB: bus bandwidth {mbit / fast:.0f} Mbit/s, baseline {mbit / base:.0f};",
                self.judge(f"{base / fast:.3f}x,", base / fast >= least_ratio),
                self.judge(f"{share:.1%} of the flows", share >= least_share),
            )

    def uneven(self) -> None:
        self.ring([FLOW_MBIT / 4, FLOW_MBIT, FLOW_MBIT, FLOW_MBIT], least_ratio=1.6, least_share=0.9)

    def even(self) -> None:
        # Both fill the flows, so they tie, and one run differs from the next by up to a percent.
        self.ring([FLOW_MBIT] * 4, least_ratio=0.99, least_share=0.9)

    def latency(self) -> None:
        print("One-way latency on loopback, against a bare TCP ping-pong in the same processes")
        with Cluster(1) as cluster:
            scenario: list[str | int] = ["ping-pong", 8, 128, 1024, 2048]
            ours, theirs = (
                rows(finish(self.start(cluster, [0, 0], scenario, env | {"NCCL_SOCKET_IFNAME": "lo"})[0])[0])
                for env in (FAST_SOCKET, BASELINE)
            )
        for (size, fast, bare), (_, base, its_bare) in zip(ours, theirs, strict=True):
            print(
                f"  {size:5.0f} B: {fast * 1e6:.2f} us, bare {bare * 1e6:.2f};",
                self.judge(f"{fast / bare:.2f}x;", fast / bare <= 1.25),
                f"baseline {base / its_bare:.1f}x",
            )

    def collnet(self) -> None:
        nodes, mbit, size = 4, 200, 32 * MIB
        print(f"CollNet, {nodes} nodes and {nodes} reducers at {mbit} Mbit/s, 256 KiB calls, eight in flight")
        with Cluster(2 * nodes, mbit) as cluster:
            pool = cluster.start_pool(range(nodes, 2 * nodes))
            ranks, _ = self.start(cluster, [*range(nodes)], ["chain", 4 * MIB, size, size, size], pool.env)
            seconds = statistics.median(slowest(finish(ranks)))
        share = size * 8e-6 / seconds / mbit
        print(
            f"  {size // MIB:5} MiB: {seconds:.3f} s, exact;",
            self.judge(f"{share:.1%} of the link", share >= 0.9),
        )


def rows(output: str) -> list[list[float]]:
    return [[float(word) for word in line.split()] for line in output.splitlines()]


def slowest(outputs: list[str]) -> list[float]:
    return [max(row[1] for row in ranks) for ranks in zip(*map(rows, outputs), strict=True)]


def main() -> int:
    parts = ["uneven", "even", "latency", "collnet"]
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--mib", type=int, nargs="+", default=[64, 256, 1024], help="the ring's message sizes"
    )
    parser.add_argument("--congestion", help="the ring's TCP congestion control (default: the system's)")
    arguments = parser.parse_args()
    prepare(arguments, ["nccl-bench", "allsum-server"])
    bench = Bench([mib * MIB for mib in arguments.mib], arguments.congestion)
    for part in arguments.only:
        getattr(bench, part)()
    return int(bench.missed)


if __name__ == "__main__":
    run_main(main)
