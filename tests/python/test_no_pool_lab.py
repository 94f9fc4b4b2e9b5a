"""Jobs with no pool on the lab's hosts, which must find one another's own reducers through torch's store."""

import os

import pytest
import torch.distributed as dist
from test_hosts import check_sum

import allsum
from support.forked import fork_ranks
from support.lab.cluster import Cluster

HOSTS = [0, 0, 1, 2]


@pytest.mark.parametrize("case", ["plain", "containers", "the master is loopback to itself"])
def test_hosts_find_one_another(case):
    def body(rank):
        host = HOSTS[rank]
        cluster.enter(host)
        master = "127.0.1.1" if host == 0 and "loopback" in case else cluster.address(0)
        os.environ.update(
            MASTER_ADDR=master, MASTER_PORT="29500", ALLSUM_SERVERS="", ALLSUM_SHARED_MEMORY="1"
        )
        os.environ.update({"NCCL_HOSTID": "one"} if case == "containers" else {})
        # Gloo, which lies under the group, then finds its address by the host's name.
        del os.environ["GLOO_SOCKET_IFNAME"]
        dist.init_process_group("allsum", rank=rank, world_size=len(HOSTS))
        check_sum(rank, range(len(HOSTS)))
        dist.barrier()
        counters = allsum.counters()
        dist.destroy_process_group()
        return counters.bytes_sent > 0, counters.failovers

    with Cluster(3) as cluster:
        names = "".join(f"{cluster.address(host)} {cluster.name}{host}\n" for host in range(3))
        (cluster.folder / "hosts").write_text(names)
        assert fork_ranks(body, len(HOSTS), 120) == [(True, 0)] * len(HOSTS)
