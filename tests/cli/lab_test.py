"""A job across the lab's hosts is exact, each worker sends its bytes once, and the lab cleans up."""

import json
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks" / "lab"))
from cluster import LAB, Cluster, finish, require_lab

SIZE = 4 << 20


def each_worker_sends_its_bytes_once(programs):
    with Cluster(hosts=6, mbit=400) as cluster:
        pool = cluster.start_pool(programs / "allsum-server", hosts=[4, 5])
        bench = [programs / "allsum", "bench", "--sizes", SIZE, "--in-place", "-w", 0, "-n", 1, "--json"]
        report = json.loads(finish(cluster.start_ranks(bench, range(4), pool.env), timeout=120)[0])
        assert report["wrong"] == 0, report
        # One timed call and one checked call. A ring would send 1.5 times as much.
        for host in range(4):
            assert 2 * SIZE < cluster.traffic(host)[0] < 2 * SIZE * 1.3, cluster.traffic(host)
    assert not any(reducer.running() for reducer in pool.reducers)
    assert cluster.name not in subprocess.check_output(["ip", "netns", "list"], text=True)


def a_slow_reducer_is_named_and_gets_less(programs):
    with Cluster(hosts=5, mbit=100) as cluster:
        cluster.set_rate(3, 8)
        pool = cluster.start_pool(programs / "allsum-server", hosts=[2, 3, 4])
        bench = [programs / "allsum", "bench", "--sizes", SIZE, "--in-place", "-w", 8, "-n", 1, "--json"]
        ranks = cluster.start_ranks(bench, range(2), pool.env)
        report = json.loads(finish(ranks, timeout=240)[0])
        assert report["wrong"] == 0, report
        assert f"reducer {cluster.address(3)}:29600 is slow" in ranks[0].err(), ranks[0].err()
        fast, slow, other = (reducer["bytes_sent"] for reducer in report["reducers"])
        assert 0 < slow < (fast + other) / 4, report["reducers"]


def the_comparison_runs(programs):
    command = [sys.executable, LAB.parents[1] / "allreduce" / "compare.py", "--programs", programs, "--json"]
    command += ["--workers", "3", "--reducers", "2", "--sizes", "4,100004", "--calls", "3"]
    report = json.loads(subprocess.check_output([*command, "--contenders", "allsum,star"], timeout=120))
    assert [row["bytes"] for row in report["results"]] == [4, 100004]
    assert all(row["seconds"].keys() == {"allsum", "star"} for row in report["results"])


if __name__ == "__main__":
    require_lab()
    each_worker_sends_its_bytes_once(Path(sys.argv[1]))
    a_slow_reducer_is_named_and_gets_less(Path(sys.argv[1]))
    the_comparison_runs(Path(sys.argv[1]))
