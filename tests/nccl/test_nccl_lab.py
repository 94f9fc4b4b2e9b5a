"""The NCCL plugin on hosts of their own, where packets can vanish and interfaces can be made."""

import re

from support.lab.cluster import Cluster
from support.lab.harness import start_nccl_ranks
from support.paths import build
from support.processes import finish, wait_until

REMOTE_ERROR = 16  # the driver's exit status
# Unlimited links are only as fast as the processors, which would leave the race against the ring to chance.
NO_RACE = {"NCCL_ALGO": "CollNetChain"}


def start(cluster, hosts, scenario, env):
    return start_nccl_ranks(cluster, [build.program("nccl-driver"), *scenario], hosts, env)[0]


def test_one_node_cut_off_from_the_pool_makes_all_fall_back():
    with Cluster(4) as cluster:
        env = cluster.start_pool([3]).env | NO_RACE
        assert finish(start(cluster, [0, 1, 2], ["either-way"], env)) == ["reducers\n"] * 3
        cluster.cut(1, 3)
        # The node that counts the votes, and then another.
        for hosts in ([1, 0, 2], [0, 1, 2]):
            ranks = start(cluster, hosts, ["either-way"], env | {"ALLSUM_NCCL_POOL_WAIT": "1"})
            assert finish(ranks) == ["ring\n"] * 3
            for rank in ranks:
                assert "all nodes do without the reducers, because the node at" in rank.err()


def test_one_reducer_that_all_can_reach_is_enough():
    with Cluster(6) as cluster:
        env = cluster.start_pool([3, 4, 5]).env | NO_RACE
        cluster.cut(0, 3)
        cluster.cut(2, 4)
        ranks = start(cluster, [0, 1, 2], ["either-way"], env)
        assert finish(ranks) == ["reducers\n"] * 3
        # Each node still reaches two reducers, but none is common to all.
        cluster.cut(1, 5)
        ranks = start(cluster, [0, 1, 2], ["either-way"], env | {"ALLSUM_NCCL_POOL_WAIT": "2"})
        assert finish(ranks) == ["ring\n"] * 3


def start_under_run(cluster, hosts, env):
    command = [build.program("allsum"), "run", "--", build.program("nccl-driver"), "either-way"]
    return start_nccl_ranks(cluster, command, hosts, env)[0]


def measured(rank):
    """What the reducers and the links carried, in Mbit/s."""
    return [int(rate) for rate in re.findall(r"reducers sum (\d+) .* carry (\d+)", rank.err())[0]]


def test_the_vote_goes_by_what_the_pool_carries_and_not_by_its_length():
    with Cluster(5, mbit=40) as cluster:
        cluster.name_hosts("pool", [4])
        env = cluster.start_pool([4]).env | {"ALLSUM_SERVERS": "pool"}
        cluster.set_rate(4, 400)
        ranks = start(cluster, range(4), ["either-way"], env)
        assert finish(ranks) == ["reducers\n"] * 4
        assert max(measured(ranks[0])) <= 44
    with Cluster(6, mbit=400) as cluster:
        env = cluster.start_pool([3, 4, 5]).env
        for host in (3, 4, 5):
            cluster.set_rate(host, 60)
        ranks = start_under_run(cluster, range(3), env | {"ALLSUM_OWN_REDUCER": "0"})
        assert finish(ranks) == ["ring\n"] * 3
        assert "sent nothing to the reducers" in ranks[0].err()
        assert measured(ranks[2])[0] <= 66


def test_the_vote_counts_the_workers_own_reducers():
    with Cluster(5, mbit=60) as cluster:
        env = cluster.start_pool([4]).env
        ranks = start_under_run(cluster, range(4), env)
        finish(ranks)
        # The pool alone could sum a quarter of a link's rate.
        assert measured(ranks[0])[0] > 1.5 * 60 / 4


def test_nodes_with_two_cards_stay_on_the_ring():
    with Cluster(1) as cluster:
        env = cluster.start_pool([0]).env | {"NCCL_SOCKET_IFNAME": "lo,eth0"}
        ranks = start(cluster, [0, 0, 0], ["either-way"], env)
        assert finish(ranks) == ["ring\n"] * 3
        assert "several network cards" in ranks[0].err()


def test_a_vanished_peer_is_an_error_and_a_late_one_is_not():
    env = {"ALLSUM_NET_TIMEOUT": "4"}
    with Cluster(3, mbit=100) as cluster:
        # More than the sockets hold, so the window stays closed for longer than the timeout.
        late = start(cluster, [0, 2], ["late-receiver", "8M", 6000], env)
        streams = [start(cluster, [0, 1], ["stream", size], env) for size in ("100", "64K")]
        for _, receiver in streams:
            receiver.wait_for_output("streaming")
        cluster.cut(1)
        for rank in (rank for ranks in streams for rank in ranks):
            assert rank.wait() == REMOTE_ERROR, rank.err()
            assert "lost the peer" in rank.err()
        finish(late)


def test_interfaces_are_chosen_as_nccl_does():
    with Cluster(1) as cluster:
        for command in (
            "link add docker0 type veth peer name eth10",
            "addr add 198.19.0.1/24 dev docker0",
            "addr add fd00::1/64 dev eth10 nodad",
            "link set docker0 up",
            "link set eth10 up",
        ):
            cluster.run(0, ["ip", *command.split()])

        def names(**env):
            devices = finish(start(cluster, [0], ["devices"], env))[0].splitlines()
            return sorted(line.split()[1] for line in devices)

        # A new link takes up to a second to count as running.
        wait_until("the links", lambda: len(names(NCCL_SOCKET_IFNAME="^none")) == 4)
        assert names() == ["eth0", "eth10"]
        assert names(NCCL_SOCKET_IFNAME="eth1,do") == ["docker0", "eth10"]
        assert names(NCCL_SOCKET_IFNAME="=eth1,lo") == ["lo"]
        assert names(NCCL_SOCKET_IFNAME="^=eth0,eth1,lo") == ["docker0", "eth10"]
        assert names(NCCL_SOCKET_FAMILY="AF_INET") == ["eth0"]
        assert names(NCCL_SOCKET_FAMILY="AF_INET6") == ["eth10"]
        assert names(NCCL_COMM_ID="198.19.0.7:1234") == ["docker0"]
        finish(start(cluster, [0, 0], ["ring", 100_000], {"NCCL_SOCKET_FAMILY": "AF_INET6"}))

        speed = cluster.run(0, ["cat", "/sys/class/net/eth0/speed"]).strip()
        ranks = start(cluster, [0], ["devices"], {"NCCL_SOCKET_IFNAME": "eth0"})
        assert finish(ranks) == [f"net eth0 speed={speed} guid=0 pci=none\n"]
        assert "assumed" not in ranks[0].err()
