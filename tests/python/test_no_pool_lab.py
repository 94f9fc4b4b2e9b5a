"""Jobs with no pool on the lab's hosts, which must find one another's own reducers through torch's store."""

import os

import pytest
import torch
import torch.distributed as dist
from test_hosts import check_sum

import allsum
from support.forked import fork_ranks
from support.lab.cluster import Cluster

HOSTS = [0, 0, 1, 2]


@pytest.mark.parametrize("case", ["plain", "containers", "the master is loopback to itself", "a pool"])
def test_hosts_find_one_another(case):
    def body(rank):
        host = HOSTS[rank]
        cluster.enter(host)
        master = "127.0.1.1" if host == 0 and "loopback" in case else cluster.address(0)
        os.environ.update(
            MASTER_ADDR=master, MASTER_PORT="29500", ALLSUM_SERVERS="", ALLSUM_SHARED_MEMORY="1"
        )
        os.environ.update(pool)
        os.environ.update({"NCCL_HOSTID": "one"} if case == "containers" else {})
        del os.environ["GLOO_SOCKET_IFNAME"]
        dist.init_process_group("allsum", rank=rank, world_size=len(HOSTS))
        check_sum(rank, range(len(HOSTS)))
        # Gloo must listen on the interface that reaches the other hosts.
        received = torch.empty(len(HOSTS))
        dist.all_to_all_single(received, torch.arange(len(HOSTS)) + 10.0 * rank)
        assert received.tolist() == [rank + 10 * other for other in range(len(HOSTS))]
        dist.barrier()
        counters = allsum.counters()
        dist.destroy_process_group()
        return counters.bytes_sent > 0, counters.failovers

    with Cluster(3) as cluster:
        names = "".join(f"127.0.1.1 {cluster.name}{host}\n" for host in range(3))  # as on Debian and Ubuntu
        (cluster.folder / "hosts").write_text(names)
        pool = {**cluster.start_pool([2]).env, "ALLSUM_OWN_REDUCER": "0"} if case == "a pool" else {}
        assert fork_ranks(body, len(HOSTS), 120) == [(True, 0)] * len(HOSTS)
