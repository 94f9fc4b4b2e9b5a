"""The NCCL plugin on hosts of their own, where packets can vanish and interfaces can be made.

usage: lab_test.py BUILD
"""

import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks" / "lab"))
from cluster import Cluster, Command, Environment, Process, finish, require_lab, wait_until

BUILD = Path(sys.argv[1])
REMOTE_ERROR = 16  # the driver's exit status


def start(cluster: Cluster, hosts: list[int], scenario: Command, env: Environment) -> list[Process]:
    variables = {
        "DRIVER_FOLDER": tempfile.mkdtemp(dir=cluster.folder),
        "NCCL_NET_PLUGIN": str(BUILD / "lib" / "libnccl-net-allsum.so"),
        **env,
    }
    return cluster.start_ranks([BUILD / "bin" / "nccl-driver", *scenario], hosts, variables)


class PluginInTheLab(unittest.TestCase):
    def test_one_node_cut_off_from_the_pool_makes_all_fall_back(self) -> None:
        with Cluster(4) as cluster:
            pool = cluster.start_pool(BUILD / "bin" / "allsum-server", [3])
            self.assertEqual(finish(start(cluster, [0, 1, 2], ["either-way"], pool.env)), ["reducers\n"] * 3)
            cluster.cut(1, 3)
            # The node that counts the votes, and then another.
            for hosts in ([1, 0, 2], [0, 1, 2]):
                ranks = start(cluster, hosts, ["either-way"], pool.env | {"ALLSUM_NCCL_POOL_WAIT": "1"})
                self.assertEqual(finish(ranks), ["ring\n"] * 3)
                for rank in ranks:
                    self.assertIn("all nodes do without the reducers, because the node at", rank.err())

    def test_one_reducer_that_all_can_reach_is_enough(self) -> None:
        with Cluster(6) as cluster:
            pool = cluster.start_pool(BUILD / "bin" / "allsum-server", [3, 4, 5])
            cluster.cut(0, 3)
            cluster.cut(2, 4)
            ranks = start(cluster, [0, 1, 2], ["either-way"], pool.env)
            self.assertEqual(finish(ranks), ["reducers\n"] * 3)
            # Each node still reaches two reducers, but none is common to all.
            cluster.cut(1, 5)
            ranks = start(cluster, [0, 1, 2], ["either-way"], pool.env | {"ALLSUM_NCCL_POOL_WAIT": "2"})
            self.assertEqual(finish(ranks), ["ring\n"] * 3)

    def test_a_vanished_peer_is_an_error_and_a_late_one_is_not(self) -> None:
        env = {"ALLSUM_NET_TIMEOUT": "4"}
        with Cluster(3, mbit=100) as cluster:
            # More than the sockets hold, so the window stays closed for longer than the timeout.
            late = start(cluster, [0, 2], ["late-receiver", "8M", 6000], env)
            streams = [start(cluster, [0, 1], ["stream", size], env) for size in ("100", "64K")]
            for _, receiver in streams:
                receiver.wait_for_output("streaming")
            cluster.cut(1)
            for rank in (rank for ranks in streams for rank in ranks):
                self.assertEqual(rank.wait(60), REMOTE_ERROR, rank.err())
                self.assertIn("lost the peer", rank.err())
            finish(late)

    def test_interfaces_are_chosen_as_nccl_does(self) -> None:
        with Cluster(1) as cluster:
            for command in (
                "link add docker0 type veth peer name eth10",
                "addr add 198.19.0.1/24 dev docker0",
                "addr add fd00::1/64 dev eth10 nodad",
                "link set docker0 up",
                "link set eth10 up",
            ):
                cluster.run(0, ["ip", *command.split()])

            def devices(**env: str) -> list[str]:
                return finish(start(cluster, [0], ["devices"], env))[0].splitlines()

            def names(**env: str) -> list[str]:
                return sorted(line.split()[1] for line in devices(**env))

            # A new link takes up to a second to count as running.
            wait_until("the links", lambda: len(names(NCCL_SOCKET_IFNAME="^none")) == 4)
            self.assertEqual(names(), ["eth0", "eth10"])
            self.assertEqual(names(NCCL_SOCKET_IFNAME="eth1,do"), ["docker0", "eth10"])
            self.assertEqual(names(NCCL_SOCKET_IFNAME="=eth1,lo"), ["lo"])
            self.assertEqual(names(NCCL_SOCKET_IFNAME="^=eth0,eth1,lo"), ["docker0", "eth10"])
            self.assertEqual(names(NCCL_SOCKET_FAMILY="AF_INET"), ["eth0"])
            self.assertEqual(names(NCCL_SOCKET_FAMILY="AF_INET6"), ["eth10"])
            self.assertEqual(names(NCCL_COMM_ID="198.19.0.7:1234"), ["docker0"])
            finish(start(cluster, [0, 0], ["ring", 100_000], {"NCCL_SOCKET_FAMILY": "AF_INET6"}))

            speed = cluster.run(0, ["cat", "/sys/class/net/eth0/speed"]).strip()
            ranks = start(cluster, [0], ["devices"], {"NCCL_SOCKET_IFNAME": "eth0"})
            self.assertEqual(finish(ranks), [f"net eth0 speed={speed} guid=0 pci=none\n"])
            self.assertNotIn("assumed", ranks[0].err())


if __name__ == "__main__":
    require_lab()
    unittest.main(argv=sys.argv[:1])
