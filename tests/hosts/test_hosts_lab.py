"""What needs real hosts: names with several addresses, own reducers beyond loopback, and containers."""

import json
import os
import signal
from pathlib import Path

from support.lab.cluster import Cluster
from support.lab.harness import Job, latest
from support.paths import build
from support.processes import finish, wait_until


def under_run():
    return [build.program("allsum"), "run", "--"]


def test_a_name_stands_for_all_its_addresses_as_they_come_and_go():
    with Cluster(7) as cluster:
        cluster.name_hosts("pool", [4, 3, 2])
        job = Job(cluster, workers=2, reducers=3)
        job.env["ALLSUM_SERVERS"] = "pool"
        job.start()
        status = json.loads(cluster.run(0, [build.program("allsum"), "status", "--json"], job.env))
        assert [each["address"] for each in status["reducers"]] == [each.address for each in job.reducers]

        added = cluster.start_pool([5, 6], env=job.env)
        cluster.name_hosts("pool", [6, 2, 5, 3, 4])
        job.wait_for_reducers(5)
        cluster.name_hosts("pool", [5, 6])
        for reducer in job.reducers:
            reducer.kill()
        job.wait_for_reducers(2)
        wait_until("the others to be forgotten", lambda: latest(job.workers[0])["reducers"] == 2)
        job.stop()
        assert all("joined" in reducer.err() for reducer in added.reducers)


def test_own_reducers_take_no_bytes_beside_a_full_pool_and_all_once_it_has_gone():
    with Cluster(6) as cluster:
        # No trials, so that the bytes follow the formula alone.
        pool = cluster.start_pool(range(3, 6), env={"ALLSUM_BALANCE": "0"})
        job = Job(cluster, workers=3, reducers=0)
        job.workers = cluster.start_ranks([*under_run(), job.worker_program], range(3), pool.env)
        job.wait_for_reducers(6)
        cluster.cut(0, 1)  # had host 0 any chunks for host 1's reducer, the job would pause for five seconds
        before = latest(job.workers[0])
        wait_until("more calls", lambda: latest(job.workers[0])["calls"] > before["calls"] + 50)
        assert latest(job.workers[0])["failovers"] == 0
        cluster.mend(0)
        job.wait_for_reducers(6)
        pool.kill()
        job.wait_for_reducers(3)
        job.stop()


def test_hosts_that_cannot_reach_one_another_run_on_the_pool_without_a_word():
    with Cluster(3) as cluster:
        cluster.cut(0, 1)
        job = Job(cluster, workers=2, reducers=1).start(wrapper=under_run())
        assert [report["failovers"] for report in job.stop()] == [0, 0]
        assert all(worker.err().startswith("allsum: calls reached") for worker in job.workers)


def test_an_own_reducer_ends_with_a_launcher_that_is_killed():
    def is_running_on(cluster, host):
        namespace = Path("/run/netns", f"{cluster.name}{host}").stat().st_ino
        return any(is_reducer_in(process, namespace) for process in Path("/proc").glob("[0-9]*"))

    def is_reducer_in(process, namespace):
        try:
            return (process / "ns/net").stat().st_ino == namespace and b"--own" in (
                process / "cmdline"
            ).read_bytes()
        except OSError:
            return False

    with Cluster(3) as cluster:
        job = Job(cluster, workers=2, reducers=1)
        job.workers = cluster.start_ranks([*under_run(), job.worker_program], range(2), job.env)
        job.wait_for_reducers(3)
        assert is_running_on(cluster, 0) and is_running_on(cluster, 1)
        os.kill(job.workers[0].popen.pid, signal.SIGKILL)
        wait_until("both to end", lambda: not is_running_on(cluster, 0) and not is_running_on(cluster, 1))


def test_containers_of_one_host_combine_within_each_and_say_so_once():
    with Cluster(3) as cluster:
        pool = cluster.start_pool([2])
        env = {**pool.env, "NCCL_HOSTID": "one", "ALLSUM_JOB": "containers", "WORLD_SIZE": "4"}
        workers = [
            cluster.start(
                rank // 2,
                [build.program("checked-worker")],
                {**env, "RANK": str(rank)},
            )
            for rank in range(4)
        ]
        wait_until("the job to run", lambda: all(map(latest, workers)))
        workers[0].popen.send_signal(signal.SIGUSR1)
        finish(workers)
        assert latest(workers[0])["hosts"] == 2
        (line,) = "".join(worker.err() for worker in workers).splitlines()
        assert "rank 2: it is on the host of rank 0 but in another network namespace" in line
