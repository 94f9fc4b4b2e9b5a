"""allsum-server and `allsum run`, told nothing but what Vertex AI tells them; and --colocate."""

import contextlib
import json
import os
import pty
import random
import re
import signal
import subprocess
from pathlib import Path

import pytest
from deployment import ALLSUM, BENCH, SERVER, cluster_spec, log_of, reducers_used

from support.processes import reserve_port

WORKERS = [["localhost:2222"], ["w1:2222", "w2:2222"]]
RUN = [ALLSUM, "run", "--"]


@pytest.fixture
def pools():
    """Three workers and one reducer."""
    return [*WORKERS, [f"localhost:{reserve_port()}"]]


def own_loopback_hosts(count):
    """Addresses on which a fixed port is free, whatever else runs on this machine."""
    network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
    return [f"{network}.{host + 1}" for host in range(count)]


def environment_under_run(processes, **env):
    """Gives the variables that `allsum run` passes to its command, and its log."""
    process = processes.run([*RUN, "env", "-0"], env)
    return dict(entry.split("=", 1) for entry in process.out().split("\0")[:-1]), log_of(process)


def start_replica(processes, pools, **env):
    """Starts the first reducer of the spec."""
    return processes.start_reducer((), {"CLUSTER_SPEC": cluster_spec(pools, 2, 0), **env}, listen=None)


def test_a_job_forms_from_the_spec_alone_and_its_reducers_outlive_it(processes, pools):
    pools[2].append(f"127.0.0.1:{reserve_port()}")
    workers = [
        # Vertex AI may count the reducers.
        processes.start(
            [*RUN, *BENCH], {"CLUSTER_SPEC": cluster_spec(pools, pool, index), "WORLD_SIZE": "5", "RANK": "4"}
        )
        for pool, index in [(0, 0), (1, 0), (1, 1)]
    ]
    workers[0].wait_for_output("waiting for reducer")
    reducers = [
        start_replica(processes, pools),
        processes.start([*RUN, "false"], {"CLUSTER_SPEC": cluster_spec(pools, 2, 1)}),
    ]
    assert reducers_used(workers, ranks=3) == set(pools[2])

    status = processes.run([ALLSUM, "status", "--interval=1ms"], {"CLUSTER_SPEC": cluster_spec(pools, 0, 0)})
    assert pools[2][1] in status.out()
    for reducer in reducers:
        reducer.popen.terminate()
        assert reducer.wait() == 0
        for rank in range(3):
            for event in ("joined", "left"):
                assert re.search(rf"INFO .*rank {rank} of 3 at \S*127.0.0.1\S*:\d+ {event}", log_of(reducer))


def test_the_ranks_and_tf_config_leave_out_the_reducers(processes, pools):
    tasks = dict(zip(["chief", "worker", "ps"], pools, strict=True))
    tf_config = {"cluster": tasks, "task": {"type": "ps", "index": 0}, "job": "{}"}
    processes.start_reducer((), {"TF_CONFIG": json.dumps(tf_config)}, listen=None)
    tf_config["task"] = {"type": "worker", "index": 1, "cloud": "x"}
    given = {"TF_CONFIG": json.dumps(tf_config), "WORLD_SIZE": "4", "RANK": "3", "MASTER_PORT": "77"}
    tf_config["cluster"] = {"chief": WORKERS[0], "worker": WORKERS[1]}
    for spec in ("", cluster_spec(pools, 1, 1)):
        env, _ = environment_under_run(processes, CLUSTER_SPEC=spec, **given)
        wanted = {"WORLD_SIZE": "3", "RANK": "2", "PET_NNODES": "3", "PET_NODE_RANK": "2"}
        wanted |= {"MASTER_ADDR": "localhost", "MASTER_PORT": "77", "PET_MASTER_PORT": "77"}
        wanted |= {"ALLSUM_SERVERS": pools[2][0], "NCCL_NET": "allsum", "NCCL_COLLNET_ENABLE": "1"}
        assert {name: env.get(name) for name in wanted} == wanted
        assert json.loads(env["TF_CONFIG"]) == tf_config


def test_with_n_each_replica_has_that_many_ranks(processes):
    command = [ALLSUM, "run", "-n", 2, "--", "sh", "-c", "echo $RANK/$WORLD_SIZE/$LOCAL_RANK/$ALLSUM_JOB"]
    process = processes.run(command, {"CLUSTER_SPEC": cluster_spec(WORKERS, 1, 1), "CLOUD_ML_JOB_ID": "42"})
    assert sorted(process.out().split()) == ["4/6/0/vertex-42", "5/6/1/vertex-42"]


def test_jobs_and_trials_get_names_of_their_own_that_their_replicas_share(processes):
    def name(pools, pool, **variables):
        env, _ = environment_under_run(processes, CLUSTER_SPEC=cluster_spec(pools, pool, 0), **variables)
        return env["ALLSUM_JOB"]

    launches = [
        (WORKERS, {}),
        ([["localhost:1"], WORKERS[1]], {}),
        (WORKERS, {"CLOUD_ML_JOB_ID": "42", "CLOUD_ML_TRIAL_ID": "1"}),
        (WORKERS, {"CLOUD_ML_JOB_ID": "42", "CLOUD_ML_TRIAL_ID": "2"}),
    ]
    names = [name(pools, 0, **variables) for pools, variables in launches]
    assert names == [name(pools, 1, **variables) for pools, variables in launches]
    assert len(set(names)) == len(launches)


def test_with_no_pool_2_it_runs_with_fast_socket_alone(processes):
    for spec in (
        cluster_spec(WORKERS, 0, 0),
        '{"cluster": {"chief": ["a:1"], "ps": [], "other": 3}, "task": {"type": "chief", "index": 0}}',
    ):
        env, log = environment_under_run(processes, CLUSTER_SPEC=spec)
        assert "Fast Socket alone" in log
        assert (env["NCCL_NET"], env.get("ALLSUM_SERVERS")) == ("allsum", None)


def test_an_evaluator_only_runs_the_command(processes):
    env, _ = environment_under_run(processes, CLUSTER_SPEC=cluster_spec([*WORKERS, ["r:1"], ["e:1"]], 3, 0))
    assert "ALLSUM_SERVERS" not in env


def test_line_ends_a_byte_order_mark_and_spacing_change_nothing(processes, pools):
    pools[1] = []
    start_replica(processes, pools)
    spec = json.loads(cluster_spec(pools, 0, 0))
    spread = json.dumps(spec, indent="\t", sort_keys=True)
    seen = []
    for text in (json.dumps(spec), "\ufeff" + spread.replace("\n", "\r\n") + "\r\n", f"  {spread}\n\n"):
        env, _ = environment_under_run(processes, CLUSTER_SPEC=text)
        seen.append({**env, "CLUSTER_SPEC": None, "ALLSUM_RUN_SOCKET": None})
    assert seen == seen[:1] * 3


def test_the_derived_token_admits_only_this_job(processes, pools):
    reducer = start_replica(processes, pools, CLOUD_ML_JOB_ID="1")
    ours = {"CLUSTER_SPEC": cluster_spec(pools, 0, 0), "CLOUD_ML_JOB_ID": "1"}
    token = environment_under_run(processes, **ours)[0]["ALLSUM_TOKEN"]
    for change in (
        {"CLOUD_ML_JOB_ID": "2"},
        {"CLUSTER_SPEC": cluster_spec([WORKERS[0], ["w1:2222"], pools[2]], 0, 0)},
        {"ALLSUM_TOKEN": "given to the workers only"},
    ):
        assert "the same token" in processes.run([*RUN, "true"], ours | change, status=1).err()
    assert re.search(r"WARNING refused \S*127.0.0.1", log_of(reducer))
    assert token not in reducer.err()


def test_a_given_token_replaces_the_derived_one(processes, pools):
    start_replica(processes, pools, ALLSUM_TOKEN="ours")
    processes.run([*RUN, "true"], {"CLUSTER_SPEC": cluster_spec(pools, 0, 0), "ALLSUM_TOKEN": "ours"})
    processes.run([*RUN, "true"], {"CLUSTER_SPEC": cluster_spec(pools, 0, 0)}, status=1)


def test_the_wait_for_reducers_is_bounded(processes, pools):
    pools[2].append(f"127.0.0.1:{reserve_port()}")
    spec = cluster_spec(pools, 0, 0)
    env, log = environment_under_run(processes, CLUSTER_SPEC=spec, ALLSUM_TIMEOUT="200ms")
    assert f"WARNING allsum: starting without reducer {pools[2][0]}" in log
    assert env["ALLSUM_SERVERS"] == ",".join(pools[2])
    start_replica(processes, pools)
    _, log = environment_under_run(processes, CLUSTER_SPEC=spec, ALLSUM_TIMEOUT="10")
    assert f"WARNING allsum: starting without reducer {pools[2][1]}" in log


@pytest.mark.parametrize(
    ("words", "status", "line"),
    [
        (["--frobnicate", "--", "true"], 2, "ERROR allsum: unknown argument"),
        (["-n", 0, "--", "true"], 2, "ERROR allsum: -n/--ranks"),
        ([], 2, "ERROR allsum: no program"),
        (["--", 'no"such\nprogram'], 127, "ERROR allsum: cannot run"),
        (["-n", 1, "--", "false"], 1, "ERROR allsum: rank 0 exited with status 1"),
        (["--reducers", 1, "--", "true"], 0, "WARNING allsum: --reducers has no effect"),
    ],
)
def test_every_line_of_run_is_json_with_its_severity(processes, words, status, line):
    env = {"CLUSTER_SPEC": cluster_spec(WORKERS, 0, 0)}
    assert line in log_of(processes.run([ALLSUM, "run", *words], env, status))


def spec_with(cluster=None, **task):
    pools = {"workerpool0": ["a:1"], "workerpool2": ["b:1"], **(cluster or {})}
    return json.dumps({"cluster": pools, "task": {"type": "workerpool2", "index": 0, **task}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (spec_with()[:-1], "CLUSTER_SPEC is not JSON"),
        (os.fsdecode(b'{"\xff\n'), "CLUSTER_SPEC is not JSON"),
        ("[" * 50000, "nested"),
        ("[]", "CLUSTER_SPEC is a list"),
        ("{}", "no key cluster"),
        ('{"cluster": {"workerpool0": ["a:1"]}}', "no key task"),
        (spec_with({"workerpool2": "b:1"}), "cluster.workerpool2 in"),
        (spec_with({"workerpool2": ["b:1", 7]}), "cluster.workerpool2[1] in"),
        (spec_with({"workerpool2": ["b:99999"]}), "cluster.workerpool2[0] in"),
        (spec_with({"workerpool2": ['b"\n:1']}), "cluster.workerpool2[0] in"),
        (spec_with({"workerpool2": ["b:1", "B:1"]}), "lists a replica twice"),
        (spec_with({"workerpool0": []}), "no worker under workerpool0"),
        (spec_with(type="workerpool1"), "task.type in"),
        (spec_with(type=None), "task.type in"),
        (spec_with(index=1), "task.index in"),
        (spec_with(index=0.5), "task.index in"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_a_broken_spec_gets_one_line_that_names_the_key(processes, text, cause):
    server = processes.run([SERVER], {"CLUSTER_SPEC": text}, status=2)
    run = processes.run([*RUN, "true"], {"CLUSTER_SPEC": text}, status=2)
    assert log_of(server).startswith("ERROR ")
    for said in (log_of(server), log_of(run)):
        assert cause in said and "\n" not in said


def test_a_reducer_in_a_pool_of_workers_is_told_where_it_belongs(processes):
    misplaced = processes.run([SERVER], {"CLUSTER_SPEC": spec_with(type="workerpool0")}, status=2)
    assert "third worker pool" in log_of(misplaced)


def test_as_process_1_it_exits_0_on_sigterm(processes, pools):
    alone = ["unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*alone, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("process namespaces are not allowed here")
    for command in ([SERVER], [*RUN, "false"]):
        parent = processes.start([*alone, *command], {"CLUSTER_SPEC": cluster_spec(pools, 2, 0)})
        environment_under_run(processes, CLUSTER_SPEC=cluster_spec(pools, 0, 0))  # waits for the reducer
        pid = int(Path(f"/proc/{parent.popen.pid}/task/{parent.popen.pid}/children").read_text())
        assert re.search(r"NSpid:.*\t1\n", Path(f"/proc/{pid}/status").read_text())
        os.kill(pid, signal.SIGTERM)
        assert parent.wait() == 0


def test_colocate_alone_starts_one_reducer(processes):
    job = processes.start([ALLSUM, "run", "--colocate", "-n", 2, "--", *BENCH])
    assert len(reducers_used([job], ranks=2)) == 1


def test_with_colocate_on_a_cluster_the_workers_join_the_pool(processes):
    hosts = own_loopback_hosts(2)
    spare = f"localhost:{reserve_port()}"
    pools = [[f"{hosts[0]}:2222"], [f"{hosts[1]}:2222"], [spare]]
    processes.start([SERVER], {"CLUSTER_SPEC": cluster_spec(pools, 2, 0)})
    command = [ALLSUM, "run", "--colocate", "-n", 2, "--", *BENCH]
    workers = [processes.start(command, {"CLUSTER_SPEC": cluster_spec(pools, pool, 0)}) for pool in (0, 1)]
    assert reducers_used(workers, ranks=4) == {f"{hosts[0]}:29600", f"{hosts[1]}:29600", spare}


def test_of_a_launchers_ranks_on_one_machine_only_the_first_starts_the_colocated_reducer(processes):
    job = {"ALLSUM_SERVERS": own_loopback_hosts(1)[0], "ALLSUM_JOB": "j", "SLURM_NTASKS": "3"}
    command = [ALLSUM, "run", "--colocate", "--", *BENCH]
    ranks = [processes.start(command, {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, **job}) for rank in "012"]
    assert len(reducers_used(ranks, ranks=3)) == 1


def test_a_rank_is_kept_from_where_further_ranks_would_inherit_it(tmp_path):
    def rank_for(name, stdin=subprocess.DEVNULL):
        (tmp_path / name).write_text("#!/bin/sh\nprintf %s $RANK")
        (tmp_path / name).chmod(0o755)
        env = {**os.environ, "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
        command = [ALLSUM, "run", "--reducers", "0", "--", tmp_path / name]
        return subprocess.check_output(command, stdin=stdin, env=env, text=True)

    assert [rank_for(name) for name in ("train", "srun", "mpirun.openmpi")] == ["1", "", ""]
    with contextlib.ExitStack() as cleanup:
        _, terminal = (cleanup.enter_context(open(end, "rb")) for end in pty.openpty())
        assert rank_for("train", terminal) == ""


def test_a_mistake_with_colocate_is_named(processes):
    command = [ALLSUM, "run", "--colocate", "--", "true"]
    unlisted = processes.run(command, {"RANK": "1", "WORLD_SIZE": "2"}, status=2)
    assert "machines in ALLSUM_SERVERS" in unlisted.err()
    assert "cannot listen" in processes.run(command, processes.start_pool(1).env, status=1).err()
