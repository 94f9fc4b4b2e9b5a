#!/usr/bin/env python3
"""Times the NCCL plugin's tables, driven as NCCL drives them, and judges them against their targets.

Needs root, for the lab. The peer in docs/performance.md is NCCL's socket transport, exported as a plugin.
In the rings both have four data sockets, and tc holds each socket to its rate. On loopback the two take turns
in the same processes, each with its defaults. A peer's regMr must give a handle, which NCCL's own does not.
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
SIZES = ["8", "1K", "8K", "32K", "64K", "128K", "256K", "512K", "1M", "4M"]
# For allsum, and for NCCL's own sockets.
FOUR_FLOWS = {
    "ALLSUM_NET_SOCKETS": "4",
    "NCCL_SOCKET_NTHREADS": "4",
    "NCCL_NSOCKS_PERTHREAD": "1",
}


class Bench:
    def __init__(self, sizes: list[int], congestion: str | None, peer: Path | None) -> None:
        self.sizes, self.congestion, self.peer = sizes, congestion, peer
        self.missed = False

    def judge(self, figure: str, met: bool) -> str:
        self.missed |= not met
        return figure if met else f"{figure} (MISSED)"

    def start(
        self, cluster: Cluster, hosts: list[int], scenario: list[str | int], env: dict[str, str]
    ) -> tuple[list[Process], Path]:
        command: Command = [build.program("nccl-bench"), *scenario]
        return start_nccl_ranks(cluster, command, hosts, {"NCCL_SOCKET_IFNAME": "eth0", **env})

    def ring_seconds(self, one_flow_mbit: float, settings: dict[str, str]) -> list[float]:
        """Holds each socket of each rank to its rate, outside the plugin, once all are connected."""
        with Cluster(RING_RANKS) as cluster:
            if self.congestion:
                for host in range(RING_RANKS):
                    route = ["198.18.0.0/16", "dev", "eth0", "congctl", self.congestion]
                    cluster.run(host, ["ip", "route", "replace", *route])
            ranks, folder = self.start(
                cluster, [*range(RING_RANKS)], ["ring", 16 * MIB, *self.sizes], settings
            )
            for host, rank in enumerate(ranks):
                rank.wait_for_output("connected")
                rules = ["qdisc add dev eth0 root handle 1: htb"]
                for number, port in enumerate(ports_to_next(cluster, host), start=1):
                    # The third socket carries data both in Fast Socket and in NCCL's own transport.
                    mbit = one_flow_mbit if number == 3 else FLOW_MBIT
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

    def ring(self, one_flow_mbit: float, least_ratio: float, least_share: float) -> None:
        flows = [one_flow_mbit, FLOW_MBIT, FLOW_MBIT, FLOW_MBIT]
        print(f"Ring all-reduce, {RING_RANKS} nodes, flows of {', '.join(f'{f:g}' for f in flows)} Mbit/s")
        ours = self.ring_seconds(one_flow_mbit, FOUR_FLOWS)
        theirs = (
            self.ring_seconds(one_flow_mbit, FOUR_FLOWS | {"NCCL_NET_PLUGIN": str(self.peer)})
            if self.peer
            else []
        )
        for index, size in enumerate(self.sizes):
            mbit = size * 8e-6 * 2 * (RING_RANKS - 1) / RING_RANKS
            share = mbit / ours[index] / sum(flows)
            line = f"  {size // MIB:5} MiB: bus bandwidth {mbit / ours[index]:.0f} Mbit/s, "
            line += self.judge(f"{share:.1%} of the flows", share >= least_share)
            if theirs:
                ratio = theirs[index] / ours[index]
                line += f"; the peer {mbit / theirs[index]:.0f}, " + self.judge(
                    f"{ratio:.3f}x", ratio >= least_ratio
                )
            print(line)

    def uneven(self) -> None:
        self.ring(FLOW_MBIT / 4, least_ratio=1.6, least_share=0.9)

    def even(self) -> None:
        # Both fill the flows, so they tie, and one run differs from the next by up to a percent.
        self.ring(FLOW_MBIT, least_ratio=0.99, least_share=0.9)

    def loopback(self) -> None:
        if not self.peer:
            print("The times on loopback need --peer")
            return
        env = {"NCCL_SOCKET_IFNAME": "lo", "PEER_PLUGIN": str(self.peer)}
        for scenario in ("ping-pong", "stream"):
            print(f"A message's time on loopback, {scenario}")
            with Cluster(1) as cluster:
                times = rows(finish(self.start(cluster, [0, 0], [scenario, *SIZES], env)[0])[0])
            for size, (_, ours, theirs) in zip(SIZES, times, strict=True):
                # A peer differs from itself by about this much.
                ratio = self.judge(f"{ours / theirs:.2f}x", ours / theirs <= 1.02)
                print(f"  {size:>5}: {ours * 1e6:.1f} us, the peer {theirs * 1e6:.1f}; {ratio}")

    def collnet(self) -> None:
        nodes, mbit, size = 4, 200, 32 * MIB
        print(f"CollNet, {nodes} nodes and {nodes} reducers at {mbit} Mbit/s, 1 MiB calls, eight in flight")
        with Cluster(2 * nodes, mbit) as cluster:
            pool = cluster.start_pool(range(nodes, 2 * nodes))
            ranks, _ = self.start(cluster, [*range(nodes)], ["chain", 4 * MIB, size, size, size], pool.env)
            seconds = statistics.median(slowest(finish(ranks)))
        share = size * 8e-6 / seconds / mbit
        print(
            f"  {size // MIB:5} MiB: {seconds:.3f} s, exact;",
            self.judge(f"{share:.1%} of the link", share >= 0.9),
        )


def ports_to_next(cluster: Cluster, host: int) -> list[str]:
    """Of a host's sockets to the next host, in the order in which they were opened."""
    listing = cluster.run(host, ["ss", "-Htnp", "dst", cluster.address((host + 1) % RING_RANKS)])
    found = re.findall(r":(\d+) +\S+:\d+ +users:.*fd=(\d+)", listing)
    return [port for port, _ in sorted(found, key=lambda socket: int(socket[1]))]


def rows(output: str) -> list[list[float]]:
    return [[float(word) for word in line.split()] for line in output.splitlines() if line[0].isdigit()]


def slowest(outputs: list[str]) -> list[float]:
    return [max(row[1] for row in ranks) for ranks in zip(*map(rows, outputs), strict=True)]


def main() -> int:
    parts = ["uneven", "even", "loopback", "collnet"]
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--mib", type=int, nargs="+", default=[64, 256, 1024], help="the ring's message sizes"
    )
    parser.add_argument("--congestion", help="the ring's TCP congestion control (default: the system's)")
    parser.add_argument("--peer", type=Path, help="another NCCL net plugin to compare with, of version 11")
    arguments = parser.parse_args()
    prepare(arguments, ["nccl-bench", "allsum-server"])
    bench = Bench([mib * MIB for mib in arguments.mib], arguments.congestion, arguments.peer)
    for part in arguments.only:
        getattr(bench, part)()
    return int(bench.missed)


if __name__ == "__main__":
    run_main(main)
