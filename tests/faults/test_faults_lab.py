"""The faults that take a real network: dropped packets, slow links, and names that move."""

import contextlib
import json
import subprocess
import time
from signal import SIGCONT, SIGSTOP

import pytest

from support.lab.cluster import Cluster
from support.lab.harness import Job, latest
from support.paths import build
from support.processes import finish, wait_until

SHORT_SILENCE = {"ALLSUM_SILENCE": "2"}
SHORT_LIMITS = SHORT_SILENCE | {"ALLSUM_HOST_SILENCE": "4"}


@contextlib.contextmanager
def running_job(workers, reducers, env):
    with Cluster(workers + reducers, mbit=20) as cluster:
        yield cluster, Job(cluster, workers, reducers, env).start()


@pytest.mark.parametrize("cut_from", [None, 1], ids=["all", "one worker"])
def test_a_reducer_that_is_cut_off_is_failed_over(cut_from):
    with running_job(workers=4, reducers=3, env=SHORT_LIMITS) as (cluster, job):
        cluster.cut(6, cut_from)
        job.expect_recovery(reducers_left=2)


def test_a_worker_that_is_cut_off_is_named():
    with running_job(workers=4, reducers=3, env=SHORT_LIMITS) as (cluster, job):
        cluster.cut(2)
        job.expect_loss(rank=2)


def test_two_ranks_that_lose_different_reducers_go_on_once_one_is_mended():
    with running_job(workers=2, reducers=2, env=SHORT_SILENCE) as (cluster, job):
        cluster.cut(2, 0)
        cluster.cut(3, 1)
        for worker in job.workers:
            worker.wait_for_output("is out of use")
        cluster.mend(3)
        job.wait_for_reducers(1)
        assert [(report["failovers"], report["rejoins"]) for report in job.stop()] == [(2, 1)] * 2


def test_two_ranks_with_no_reducer_in_common_name_each_other_and_their_own_broken_path():
    with running_job(workers=2, reducers=2, env=SHORT_LIMITS) as (cluster, job):
        cluster.cut(2, 0)
        cluster.cut(3, 1)
        for rank, worker in enumerate(job.workers):
            assert worker.wait() == 3
            assert f"peer lost: lost rank {1 - rank}" in worker.err()
            assert f"rank {rank} cannot ask reducer {cluster.address(2 + rank)}" in worker.err()


def test_hosts_return_from_an_outage_at_different_times():
    with running_job(workers=3, reducers=2, env=SHORT_SILENCE) as (cluster, job):
        for host in range(cluster.hosts):
            cluster.cut(host)
        job.workers[0].wait_for_output("waiting for a reducer to come back")
        for host in (0, 3, 1):
            cluster.mend(host)
        job.workers[0].wait_for_output("rank 2, whose host is down or cut off")
        time.sleep(7)  # outlasts the silence limit and the grace for a closed connection; nothing may give up
        for host in (2, 4):
            cluster.mend(host)
        job.wait_for_reducers(2)
        job.stop()


def test_a_stopped_rank_is_lost_only_once_its_host_is_silent():
    with running_job(workers=2, reducers=2, env=SHORT_LIMITS) as (cluster, job):
        job.workers[1].popen.send_signal(SIGSTOP)
        time.sleep(8)  # twice the host silence limit, which must not apply while the host answers
        job.workers[1].popen.send_signal(SIGCONT)
        job.wait_for_reducers(2)
        job.workers[1].popen.send_signal(SIGSTOP)
        wait_until("a second warning", lambda: job.workers[0].err().count("seems to be stopped") == 2)
        cluster.cut(1)
        assert job.workers[0].wait() == 3
        assert "peer lost: lost rank 1: silent for over 4 s" in job.workers[0].err()


def test_a_rank_behind_an_mtu_hole_is_named():
    with running_job(workers=3, reducers=3, env=SHORT_SILENCE | {"ALLSUM_TIMEOUT": "12"}) as (cluster, job):
        # The switch then drops that host's full-sized frames, and tells nobody.
        port = ["ip", "-n", f"{cluster.name}-switch", "link", "set", "port1", "mtu", "1500"]
        subprocess.run([*port, "gso_max_segs", "1"], check=True)
        for host in range(cluster.hosts):
            cluster.run(host, ["ip", "link", "set", "eth0", "gso_max_segs", "1"])
        for worker in job.workers:
            assert worker.wait() == 3
            error = worker.err().splitlines()[-1]
            assert "no data gets through between rank 1 and the pool" in error


@pytest.mark.parametrize("old_address_stays", [False, True])
def test_a_reducer_comes_back_at_a_new_address_under_its_name(old_address_stays):
    """If the name keeps its old address, which is silent, the workers must try the second."""
    with Cluster(hosts=4, mbit=20) as cluster:
        # The workers' own names lead to loopback, which does no harm since they only dial out.
        own_names = f"127.0.0.1 localhost {cluster.name}0 {cluster.name}1\n"
        hosts, lookups = cluster.folder / "hosts", cluster.folder / "nsswitch.conf"
        hosts.write_text(f"{own_names}{cluster.address(2)} reducer\n")
        lookups.write_text("hosts: files\n")
        job = Job(cluster, workers=2, reducers=1, env=SHORT_SILENCE)
        job.env["ALLSUM_SERVERS"] = "reducer"
        script = 'mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/nsswitch.conf && shift && exec "$@"'
        job.env["RESOLV_MULTI"] = "on"
        job.start(wrapper=["unshare", "--mount", "sh", "-c", script, hosts, lookups])
        cluster.cut(2)
        places = [2, 3] if old_address_stays else [3]
        hosts.write_text(own_names + "".join(f"{cluster.address(place)} reducer\n" for place in places))
        job.restart_reducer(0, host=3)
        wait_until("the rejoin", lambda: latest(job.workers[1])["rejoins"] == 1)
        job.stop()


def test_a_rank_on_a_slow_link_gets_its_last_result_and_blames_no_reducer():
    with Cluster(hosts=4, mbit=100) as cluster:
        cluster.set_rate(1, 2)
        job = Job(cluster, workers=2, reducers=2).start()
        assert [report["failovers"] for report in job.stop()] == [0, 0]


def test_a_reducer_is_killed_in_a_call_of_several_windows():
    size = 64 << 20
    with Cluster(hosts=4, mbit=200) as cluster:
        pool = cluster.start_pool(hosts=[2, 3])
        bench = [build.program("allsum"), "bench", "--sizes", size, "--in-place", "-w", 0, "-n", 1, "--json"]
        ranks = cluster.start_ranks(bench, [0, 1], pool.env)
        # The timed call comes first.
        wait_until("the checked call", lambda: cluster.traffic(0)[0] > 1.3 * size, pause=0.1)
        pool.reducers[0].kill()
        assert json.loads(finish(ranks)[0])["wrong"] == 0
        assert [rank.err().count("is out of use") for rank in ranks] == [1, 1]


def test_beyond_loopback_a_reducer_needs_a_token_or_no_auth():
    with Cluster(hosts=1) as cluster:
        for address in (f"{cluster.address(0)}:0", "0.0.0.0:0"):
            refused = cluster.start(0, [build.program("allsum-server"), "--listen", address])
            assert refused.wait() == 2 and "--no-auth" in refused.err()
            cluster.start_reducer(0, address, ["--no-auth"])
