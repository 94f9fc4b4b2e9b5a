"""A job across the lab's hosts is exact, sends each byte once, and sends less to a slow reducer."""

import json
import subprocess

from support.lab.cluster import Cluster
from support.lab.harness import Job
from support.paths import build
from support.processes import finish, wait_until

SIZE = 4 << 20
BENCH = [build.program("allsum"), "bench", "--sizes", SIZE, "--in-place", "-w", 0, "-n", 1, "--json"]


def test_each_worker_sends_its_bytes_once_and_the_lab_cleans_up():
    with Cluster(hosts=6, mbit=400) as cluster:
        pool = cluster.start_pool([4, 5])
        report = json.loads(finish(cluster.start_ranks(BENCH, range(4), pool.env))[0])
        assert report["wrong"] == 0
        # One timed call and one checked call. A ring would send 1.5 times as much.
        for host in range(4):
            assert 2 * SIZE < cluster.traffic(host)[0] < 2 * SIZE * 1.3
    assert not any(reducer.running() for reducer in pool.reducers)
    assert cluster.name not in subprocess.check_output(["ip", "netns", "list"], text=True)


def test_a_slow_reducer_is_named_and_gets_less_and_the_results_stay_exact():
    with Cluster(hosts=5, mbit=100) as cluster:
        cluster.set_rate(3, 8)
        job = Job(cluster, workers=2, reducers=3).start(SIZE)
        job.workers[0].wait_for_output(f"reducer {job.reducers[1].address} is slow", timeout=240)

        def gets_less():
            before = {host: cluster.traffic(host)[1] for host in (2, 3, 4)}

            def received(*hosts):
                return sum(cluster.traffic(host)[1] - before[host] for host in hosts)

            # Several calls, since within one the fast reducers are ahead whatever the weights are.
            wait_until("three more calls", lambda: received(2, 4) > 3 * len(job.workers) * SIZE, pause=0.3)
            return 0 < received(3) < received(2, 4) / 4

        wait_until("the slow reducer to get less", gets_less, timeout=240)
        job.stop()  # fails if any result was wrong
