"""Jobs across the lab's hosts, with names that resolve only once their replica has started."""

import pytest
from deployment import ALLSUM, BENCH, SERVER, VertexJob, log_of, reducers_used

from support.lab.cluster import Cluster


@pytest.fixture
def lab():
    with Cluster(hosts=4) as cluster:
        yield cluster


def test_workers_wait_for_names_and_colocate(lab):
    job = VertexJob(lab, workers=3, reducers=1)
    command = [ALLSUM, "run", "--colocate", "--", *BENCH]
    last = job.start(2, command)
    last.wait_for_output("cannot resolve")
    reducer = job.start(3, [SERVER])
    middle = job.start(1, command)
    assert len(reducers_used([job.start(0, command), middle, last], ranks=3)) == 4
    assert reducer.running()


def test_a_worker_does_not_start_without_the_primary(lab, monkeypatch):
    monkeypatch.setenv("ALLSUM_TIMEOUT", "200ms")
    worker = VertexJob(lab, workers=2, reducers=1).start(1, [ALLSUM, "run", "--", "true"])
    assert worker.wait() == 1
    assert "ERROR allsum: waited" in log_of(worker) and "for the primary" in log_of(worker)


def test_each_machine_finds_itself_in_the_pool(lab):
    pool = lab.start_pool([3]).env
    command = [ALLSUM, "run", "--colocate", "--", *BENCH]
    unlisted = lab.start(0, command, pool)
    assert unlisted.wait() == 2 and "no entry of ALLSUM_SERVERS" in unlisted.err()
    pool["ALLSUM_SERVERS"] += "".join(f",{lab.address(host)}" for host in range(3))
    unguarded = lab.start(0, command, {**pool, "ALLSUM_TOKEN": ""})
    assert unguarded.wait() == 2 and "needs a token" in unguarded.err()
    assert len(reducers_used(lab.start_ranks(command, range(3), pool), ranks=3)) == 4
