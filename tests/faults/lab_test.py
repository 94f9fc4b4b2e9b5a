"""The faults that take a real network: dropped packets, slow links, and names that move.

usage: lab_test.py PROGRAMS [CASE]
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGCONT, SIGSTOP

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks" / "faults"))
import recovery
import soak
from rig import Cluster, Job, finish, latest, require_lab, wait_until

CASES_AT_ONCE = 3
SHORT_SILENCE = {"ALLSUM_SILENCE": "2"}
SHORT_LIMITS = SHORT_SILENCE | {"ALLSUM_HOST_SILENCE": "4"}


def dropped_packets_end_in_a_failover_or_name_the_rank(programs):
    for fault in (recovery.cut_reducer, recovery.cut_one_path, recovery.cut_worker):
        with Cluster(hosts=7, mbit=20) as cluster:
            fault(Job(cluster, programs, workers=4, reducers=3, env=SHORT_LIMITS).start())


def two_ranks_that_lose_different_reducers_go_on_once_one_is_mended(programs):
    with Cluster(hosts=4, mbit=20) as cluster:
        job = Job(cluster, programs, workers=2, reducers=2, env=SHORT_SILENCE).start()
        cluster.cut(2, 0)
        cluster.cut(3, 1)
        for worker in job.workers:
            worker.wait_for_output("is out of use")
        cluster.mend(3)
        job.wait_for_reducers(1)
        assert [(report["failovers"], report["rejoins"]) for report in job.stop()] == [(2, 1)] * 2


def unmended_each_names_the_other_and_its_own_broken_path(programs):
    with Cluster(hosts=4, mbit=20) as cluster:
        job = Job(cluster, programs, workers=2, reducers=2, env=SHORT_LIMITS).start()
        cluster.cut(2, 0)
        cluster.cut(3, 1)
        for rank, worker in enumerate(job.workers):
            assert worker.wait(60) == 3
            assert f"peer lost: lost rank {1 - rank}" in worker.err(), worker.err()
            assert f"rank {rank} cannot ask reducer {cluster.address(2 + rank)}" in worker.err(), worker.err()


def hosts_return_from_an_outage_at_different_times(programs):
    with Cluster(hosts=5, mbit=20) as cluster:
        job = Job(cluster, programs, workers=3, reducers=2, env=SHORT_SILENCE).start()
        for host in range(cluster.hosts):
            cluster.cut(host)
        job.workers[0].wait_for_output("waiting for a reducer to come back")
        for host in (0, 3, 1):
            cluster.mend(host)
        job.workers[0].wait_for_output("rank 2, whose host is down or cut off")
        time.sleep(7)  # past the time for which a reducer may be silent, and a closed connection be believed
        for host in (2, 4):
            cluster.mend(host)
        job.wait_for_reducers(2)
        job.stop()


def a_stopped_rank_is_lost_only_once_its_host_is_silent(programs):
    with Cluster(hosts=4, mbit=20) as cluster:
        job = Job(cluster, programs, workers=2, reducers=2, env=SHORT_LIMITS).start()
        job.workers[1].popen.send_signal(SIGSTOP)
        time.sleep(8)  # twice the host silence limit
        job.workers[1].popen.send_signal(SIGCONT)
        job.wait_for_reducers(2)
        job.workers[1].popen.send_signal(SIGSTOP)
        wait_until("a second warning", lambda: job.workers[0].err().count("seems to be stopped") == 2)
        cluster.cut(1)
        assert job.workers[0].wait(60) == 3
        assert "peer lost: lost rank 1: silent for over 4 s" in job.workers[0].err(), job.workers[0].err()


def a_rank_behind_an_mtu_hole_is_named(programs):
    with Cluster(hosts=6, mbit=20) as cluster:
        env = SHORT_SILENCE | {"ALLSUM_TIMEOUT": "12"}
        job = Job(cluster, programs, workers=3, reducers=3, env=env).start()
        # The switch then drops that host's full-sized frames, and tells nobody.
        port = ["ip", "-n", f"{cluster.name}-switch", "link", "set", "port1", "mtu", "1500"]
        subprocess.run([*port, "gso_max_segs", "1"], check=True)
        for host in range(cluster.hosts):
            cluster.run(host, ["ip", "link", "set", "eth0", "gso_max_segs", "1"])
        for worker in job.workers:
            assert worker.wait(60) == 3
            error = worker.err().splitlines()[-1]
            assert "no data gets through between rank 1 and the pool" in error, worker.err()


def a_reducer_comes_back_at_a_new_address_under_its_name(programs):
    move_reducer(programs, old_address_stays=False)


def a_name_whose_first_address_is_silent_is_reached_at_its_second(programs):
    move_reducer(programs, old_address_stays=True)


def move_reducer(programs, old_address_stays):
    with Cluster(hosts=4, mbit=20) as cluster:
        # The workers' own names lead to loopback, which does no harm since they only dial out.
        own_names = f"127.0.0.1 localhost {cluster.name}0 {cluster.name}1\n"
        hosts, lookups = cluster.folder / "hosts", cluster.folder / "nsswitch.conf"
        hosts.write_text(f"{own_names}{cluster.address(2)} reducer\n")
        lookups.write_text("hosts: files\n")
        job = Job(cluster, programs, workers=2, reducers=1, env=SHORT_SILENCE)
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


def a_rank_on_a_slow_link_gets_its_last_result_and_blames_no_reducer(programs):
    with Cluster(hosts=4, mbit=100) as cluster:
        cluster.set_rate(1, 2)
        job = Job(cluster, programs, workers=2, reducers=2).start()
        assert [report["failovers"] for report in job.stop()] == [0, 0]


def a_reducer_is_killed_in_a_call_of_256_mib(programs):
    size = 256 << 20
    with Cluster(hosts=4, mbit=1000) as cluster:
        pool = cluster.start_pool(programs / "allsum-server", hosts=[2, 3])
        bench = [programs / "allsum", "bench", "--sizes", size, "--in-place", "-w", 0, "-n", 1, "--json"]
        ranks = cluster.start_ranks(bench, [0, 1], pool.env)
        # The timed call comes first.
        wait_until("the checked call", lambda: cluster.traffic(0)[0] > 1.3 * size, timeout=300)
        pool.reducers[0].kill()
        assert json.loads(finish(ranks)[0])["wrong"] == 0
        assert [rank.err().count("is out of use") for rank in ranks] == [1, 1]


def beyond_loopback_a_reducer_needs_a_token_or_no_auth(programs):
    with Cluster(hosts=1) as cluster:
        no_token = {"ALLSUM_TOKEN": "", "ALLSUM_TOKEN_FILE": ""}
        for address in (cluster.address(0), "0.0.0.0"):
            command = [programs / "allsum-server", "--listen", f"{address}:0"]
            refused = cluster.start(0, command, no_token)
            assert refused.wait(60) == 2 and "--no-auth" in refused.err(), refused.err()
            cluster.start(0, [*command, "--no-auth"], no_token).wait_for_output("listening on ")


def the_soak_runs(programs):
    command = [sys.executable, soak.__file__, "--programs", programs, "--minutes", "0.15"]
    subprocess.run([*command, "--mbit", "20", "--encrypt"], check=True, timeout=300)


CASES = [
    dropped_packets_end_in_a_failover_or_name_the_rank,
    two_ranks_that_lose_different_reducers_go_on_once_one_is_mended,
    unmended_each_names_the_other_and_its_own_broken_path,
    hosts_return_from_an_outage_at_different_times,
    a_stopped_rank_is_lost_only_once_its_host_is_silent,
    a_rank_behind_an_mtu_hole_is_named,
    a_reducer_comes_back_at_a_new_address_under_its_name,
    a_name_whose_first_address_is_silent_is_reached_at_its_second,
    a_rank_on_a_slow_link_gets_its_last_result_and_blames_no_reducer,
    a_reducer_is_killed_in_a_call_of_256_mib,
    beyond_loopback_a_reducer_needs_a_token_or_no_auth,
    the_soak_runs,
]

if __name__ == "__main__":
    require_lab()
    cases = {case.__name__: case for case in CASES}
    if len(sys.argv) == 3:
        cases[sys.argv[2]](Path(sys.argv[1]).resolve())
    else:
        # Several at a time, since they mostly wait. Each needs a main thread of its own.
        with ThreadPoolExecutor(CASES_AT_ONCE) as pool:
            statuses = pool.map(lambda name: subprocess.call([sys.executable, *sys.argv, name]), cases)
            failed = [name for name, status in zip(cases, statuses, strict=True) if status != 0]
        sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
