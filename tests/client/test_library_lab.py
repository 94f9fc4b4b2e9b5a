"""What the library does that only hosts of their own can show."""

import json
import sys
from pathlib import Path

import pytest

from support.lab.cluster import Cluster
from support.paths import build
from support.processes import PATIENCE, finish, wait_until

RANK = [sys.executable, Path(__file__).with_name("lab_rank.py"), build.library("liballsum.so")]
OK, PEER_LOST = 0, 5


def test_what_a_rank_writes_after_aborting_a_queued_zero_copy_send_is_never_sent():
    def abort_while_queued():
        with Cluster(hosts=3) as cluster:
            cluster.set_rate(0, 1)
            pool = cluster.start_pool([2], ["--threads", 1])
            ranks = cluster.start_ranks([*RANK, "abort", cluster.address(2)], range(2), pool.env)
            aborter, other = map(json.loads, finish(ranks, PATIENCE))
        assert not aborter["queued_after"], "the abort returned while the kernel still had the pages"
        assert other["status"] in (OK, PEER_LOST)
        for index, value in enumerate(other["values"]):
            assert value == 2 * index + 3 or (other["status"], value) == (PEER_LOST, index + 2)
        return aborter["queued_before"]

    # On a busy machine the queue can drain before the abort. Such a run proves nothing, and is repeated.
    wait_until("an abort while the send is queued", abort_while_queued)


@pytest.mark.parametrize(
    "launch",
    [
        {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"},
        {"MASTER_ADDR": "clone", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "1", "GROUP_WORLD_SIZE": "1"},
    ],
)
def test_jobs_on_two_hosts_with_the_same_launcher_variables_keep_their_own_sums(launch):
    with Cluster(hosts=3) as cluster:
        pool = cluster.start_pool([2], ["--threads", 1])

        def start(host, rank):
            env = {**pool.env, **launch, "RANK": str(rank), "WORLD_SIZE": "2"}
            return cluster.start(host, [*RANK, "sum", [1, 100][host]], env)

        def jobs():
            status = [build.program("allsum"), "status", "--json", "--interval=1ms"]
            return json.loads(cluster.run(2, status, pool.env))["jobs"]

        # These two would make a whole job, if they had one name.
        first = [start(0, rank=0), start(1, rank=1)]
        wait_until("two jobs to form", lambda: len(jobs()) == 2 or not first[0].running(), pause=0.2)
        ranks = [*first, start(0, rank=1), start(1, rank=0)]
        assert [int(out) for out in finish(ranks, PATIENCE)] == [2, 200, 2, 200]
