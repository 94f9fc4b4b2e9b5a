"""deploy/slurm/job.sbatch under a real Slurm."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from deployment import ALLSUM
from slurm import NODES, Slurm

from support.lab.cluster import Cluster
from support.paths import REPOSITORY, build
from support.processes import wait_until

SCRIPT = (REPOSITORY / "deploy" / "slurm" / "job.sbatch").read_text()
CPU_HOSTS = [NODES.index("cpu0"), NODES.index("cpu1")]
TWO_REDUCERS = [
    "hetjob",
    "--partition=cpu --nodelist=cpu[0-1] --ntasks-per-node=1 --cpus-per-task=3 --no-kill",
]
STEP_BYTES = 1 << 20


@pytest.fixture(scope="module")
def slurm():
    if not Path("/usr/sbin/slurmd").exists():
        pytest.skip("Debian's slurm-wlm is not installed")
    with Cluster(hosts=len(NODES) + 1) as lab:
        yield Slurm(lab)


@pytest.fixture(autouse=True)
def _free_the_nodes(slurm):
    yield
    slurm.ask(["scancel", "--user=root"])


def script_for(*requests):
    """The script with other #SBATCH lines, which are all that a user should have to edit."""
    return re.sub(r"(?m)(^#SBATCH .*\n)+", "".join(f"#SBATCH {line}\n" for line in requests), SCRIPT)


def submit_torch(slurm, script, stop):
    venv = subprocess.check_output([REPOSITORY / "scripts" / "python-env", "torch"], text=True).strip()
    env = {"PYTHONPATH": str(REPOSITORY / "client" / "python"), "ALLSUM_PREFIX": str(build.folder)}
    # With no trials of the own reducers, a full pool takes every byte.
    env |= {"OMP_NUM_THREADS": "1", "ALLSUM_BALANCE": "0"}
    program = [f"{venv}/bin/python", Path(__file__).with_name("plain_torch.py"), stop]
    return slurm.submit(script, program, env)


def results_of(job):
    """By rank, once the job has succeeded."""
    assert job.wait() == "0:0", job.log()
    results = [json.loads(text) for text in re.findall(r"done (\{.*?\})", job.log())]
    return sorted(results, key=lambda result: result["place"])


def kill_reducer(lab, host):
    pids = subprocess.check_output(["ip", "netns", "pids", f"{lab.name}{host}"], text=True).split()
    (reducer,) = (pid for pid in pids if Path(f"/proc/{pid}/comm").read_text() == "allsum-server\n")
    os.kill(int(reducer), signal.SIGKILL)


def test_pytorch_sums_on_the_pool_and_outlives_a_reducer(slurm, tmp_path):
    def received():
        return sum(slurm.lab.traffic(host)[1] for host in CPU_HOSTS)

    before = received()
    job = submit_torch(slurm, script_for("--nodes=2 --ntasks-per-node=2", *TWO_REDUCERS), tmp_path / "stop")
    job.wait_for_output("step 50\n")
    assert received() - before > 50 * STEP_BYTES, job.log()  # of the twice as much that two hosts send

    kill_reducer(slurm.lab, CPU_HOSTS[0])
    enough = received() + 20 * STEP_BYTES
    wait_until("sums on the other reducer", lambda: received() > enough or job.status(), pause=0.3)
    (tmp_path / "stop").touch()

    results = results_of(job)
    assert [result["place"] for result in results] == [[rank, 4, rank % 2, 2] for rank in range(4)]
    hosts = [result["host"] for result in results]
    assert hosts[0] == hosts[1] != hosts[2] == hosts[3]
    assert job.log().count("shutting down") == 1


def test_with_no_reducers_component_pytorch_sums_on_the_workers(slurm, tmp_path):
    (tmp_path / "stop").touch()
    job = submit_torch(slurm, script_for("--nodes=2 --ntasks=3"), tmp_path / "stop")
    results = results_of(job)
    assert [result["place"] for result in results] == [[0, 3, 0, 2], [1, 3, 1, 2], [2, 3, 0, 1]]
    assert all(result["bytes_summed"] >= 10 * STEP_BYTES for result in results)
    assert job.log().count("allsum:") == job.log().count("calls reached") == 2, job.log()
    assert job.log().count("this rank's share") == 1  # the other line is from the host with one rank


def test_the_script_as_it_is_ends_cleanly(slurm):
    job = slurm.submit(SCRIPT, ["sh", "-c", "echo rank=$RANK/$WORLD_SIZE/$LOCAL_RANK/$LOCAL_WORLD_SIZE"])
    assert job.wait() == "0:0", job.log()
    assert set(re.findall(r"rank=(\S+)", job.log())) == {f"{rank}/32/{rank % 8}/8" for rank in range(32)}
    assert job.log().count("shutting down") == 4
    assert not re.search("Killed|CANCELLED|error", job.log())


@pytest.mark.parametrize("reducers", [TWO_REDUCERS, []], ids=["pool", "no pool"])
def test_a_job_has_the_cpus_that_it_asked_for_and_the_programs_status(slurm, reducers):
    script = script_for("--nodes=1 --ntasks-per-node=1 --cpus-per-task=5", *reducers)
    steps = 2 if reducers else 1
    wait = f"until [ $(scontrol -o show steps | grep -c 'Name=allsum') = {steps} ]; do sleep 0.1; done"
    job = slurm.submit(script, ["sh", "-c", f"{wait}; scontrol -o show steps; exit 7"])
    assert job.wait() == "7:0", job.log()
    cpus = {name: int(count) for count, name in re.findall(r" CPUs=(\d+) .* Name=(allsum\S*)", job.log())}
    assert cpus == {"allsum": 5} | ({"allsum-server": 2 * 3} if reducers else {})
    assert "Killed" not in job.log()


# Equal links need a reducer for each worker, and two workers need none.
@pytest.mark.parametrize(("workers", "reducers"), [(3, 3), (2, 0)])
def test_the_planners_script_runs(slurm, processes, workers, reducers):
    plan = f"plan --workers {workers} --worker-gbps 10 --reducer-gbps 10 --bytes 500M --emit slurm"
    job = slurm.submit(processes.run([ALLSUM, *plan.split()]).out(), ["sh", "-c", "echo rank=$RANK"])
    assert job.wait() == "0:0", job.log()
    assert sorted(re.findall(r"rank=(\d+)", job.log())) == [str(rank) for rank in range(workers)]
    assert job.log().count("shutting down") == reducers
