"""`allsum status` on a real pool, whose jobs are each in a trouble of their own."""

import json
import re
import signal

import pytest
from deployment import ALLSUM, start_troubled_job

from support.lab.elastic import ElasticJob
from support.lab.harness import Loopback
from support.processes import reserve_port, wait_until

TOKEN = {"ALLSUM_TOKEN": "secret"}
STATUS = [ALLSUM, "status", "--interval", "300ms", "--timeout", "60"]


@pytest.fixture
def pool(processes):
    return processes.start_pool(2, TOKEN)


def test_it_finds_each_jobs_trouble(processes, pool):
    start_troubled_job(processes, "slow", 2, "slow", pool.env)
    start_troubled_job(processes, "nan", 1, "nan\x1b[2J\n", pool.env)
    start_troubled_job(processes, "stuck", 0, "stuck", pool.env)
    start_troubled_job(processes, "slow", 0, "zero", pool.env, ranks=[0, 2])
    watch = processes.start([*STATUS, "--watch", "--json"], pool.env)

    def settled_jobs():
        lines = watch.out().split("\n")[:-1]
        if not lines or len(jobs := json.loads(lines[-1])["jobs"]) < 4:
            return None
        nan, slow, stuck, forming = jobs
        running = nan["calls"] > 10 and slow["calls"] > 10 and slow["bytes_per_second"] > 0
        return running and stuck["calls"] >= 6 and stuck["waiting"] and len(forming["absent"]) == 1 and jobs

    nan, slow, stuck, forming = wait_until("every job's trouble to show", settled_jobs, pause=0.2)
    assert nan["first_non_finite"].items() >= {"call": 5, "ranks": [1]}.items()
    assert (slow["name"], [group["name"] for group in slow["groups"]]) == ("slow", ["slow/0.0/0"])
    assert (slow["straggler"], slow["first_non_finite"]) == (2, None)
    assert (stuck["waiting"]["call"], stuck["waiting"]["ranks"]) == (7, [0])
    assert (forming["state"], forming["absent"]) == ("forming", [1])

    page = processes.run(STATUS, pool.env).out()
    assert "straggler: rank 2 (127.0.0.1)" in page
    assert "first NaN or Inf: call 5, from rank 1 (127.0.0.1)" in page
    assert re.search(r"call 7, .*1000.*, has waited \d+ s for rank 0 ", page)
    assert "not joined: rank 1" in page
    assert "\x1b" not in page


def test_it_finds_a_straggler_whose_waits_are_spread_over_a_large_pool(processes):
    pool = processes.start_pool(12, TOKEN)
    start_troubled_job(processes, "slow", 1, "slow", pool.env)

    def is_found():
        found = json.loads(processes.run([*STATUS, "--json"], pool.env).out())["jobs"]
        # By then no reducer has waited for more than a twelfth of the time.
        return bool(found) and found[0]["calls"] >= 24 and found[0]["straggler"] == 1

    wait_until("the straggler to show", is_found, pause=0.2)


def test_it_shows_one_job_through_its_generations():
    with Loopback(6) as hosts:
        pool = hosts.start_pool([4, 5])
        job = ElasticJob(hosts, range(3), pool.env, under=[ALLSUM, "run", "--"])
        watch = hosts.start(0, [*STATUS, "--interval", "10ms", "--watch", "--json"], pool.env)

        def reports():
            return [json.loads(line)["jobs"] for line in watch.out().split("\n")[:-1]]

        def wait_for(**fields):
            wait_until(
                str(fields), lambda: any(fields.items() <= job.items() for [job] in reports()), pause=0.1
            )

        wait_for(generation=0, world_size=3, join_name=job.env["ALLSUM_JOB"])
        job.drop([0])[0].kill()
        wait_for(generation=1, world_size=2, departed=[])
        job.add(3)
        wait_for(generation=2, world_size=3, joiners=0)


def test_it_says_who_does_not_answer(processes, pool):
    frozen, well = pool.reducers
    absent = f"127.0.0.1:{reserve_port()}"
    frozen.popen.send_signal(signal.SIGSTOP)
    servers = f"{pool.env['ALLSUM_SERVERS']},{absent}"
    status = processes.run([*STATUS, "--timeout", 2, "--servers", servers, "--json"], pool.env, status=1)
    seen = {reducer["address"]: reducer for reducer in json.loads(status.out())["reducers"]}
    assert seen[frozen.address]["error"] == "no answer in 2 s"
    assert "refused" in seen[absent]["error"]
    assert seen[well.address]["version"] in processes.run([ALLSUM, "--version"]).out().split()


def test_it_needs_the_token(processes, pool, tmp_path):
    (tmp_path / "token").write_text(TOKEN["ALLSUM_TOKEN"] + "\r\n")
    processes.run([*STATUS, "--token-file", tmp_path / "token"], pool.env | {"ALLSUM_TOKEN": "wrong"})
    assert (
        "--token-file names"
        in processes.run([*STATUS, "--token-file", tmp_path / "no"], pool.env, status=2).err()
    )
    for token in ("", "wrong"):
        page = processes.run(STATUS, pool.env | {"ALLSUM_TOKEN": token}, status=1).out()
        assert sum("REFUSED" in line and "token" in line for line in page.splitlines()) == 2, page
    assert "ALLSUM_SERVERS" in processes.run(STATUS, status=2).err()
