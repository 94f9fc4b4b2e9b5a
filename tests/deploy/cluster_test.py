"""allsum-server and `allsum run`, told nothing but what Vertex AI tells them; and --colocate."""

import json
import os
import random
import subprocess
import unittest
from pathlib import Path

from support import ALLSUM, BENCH, SERVER, Case, cluster_spec, free_port, log_of

from cluster import finish  # isort: skip

WORKERS = [["localhost:2222"], ["w1:2222", "w2:2222"]]
RUN = [ALLSUM, "run", "--"]


def own_loopback_hosts(count):
    """Addresses on which a fixed port is free, whatever else runs on this machine."""
    network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
    return [f"{network}.{host + 1}" for host in range(count)]


class Replicas(Case):
    def environment_under_run(self, *flags, **env):
        process = self.ends(0, [ALLSUM, "run", *flags, "--", "env", "-0"], **env)
        return dict(entry.split("=", 1) for entry in process.out().split("\0")[:-1]), log_of(process)

    def start_replica(self, pools, index=0, command=(SERVER,), **env):
        reducer = self.start(command, CLUSTER_SPEC=cluster_spec(pools, 2, index), **env)
        reducer.wait_for_output("listening on ")
        return reducer

    def test_a_job_forms_from_the_spec_alone_and_its_reducers_outlive_it(self):
        pools = [*WORKERS, [f"localhost:{free_port()}", f"127.0.0.1:{free_port()}"]]
        workers = [
            # Vertex AI may count the reducers.
            self.start(
                [*RUN, *BENCH], CLUSTER_SPEC=cluster_spec(pools, pool, index), WORLD_SIZE="5", RANK="4"
            )
            for pool, index in [(0, 0), (1, 0), (1, 1)]
        ]
        workers[0].wait_for_output("waiting for reducer")
        reducers = [self.start_replica(pools, 0), self.start_replica(pools, 1, [*RUN, "false"])]
        report = json.loads(finish(workers, 120)[0])
        self.assertEqual((report["workers"], report["wrong"], report["own_pool"]), (3, 0, False))
        self.assertTrue(all(reducer["bytes_sent"] > 0 for reducer in report["reducers"]), report)

        status = self.ends(0, [ALLSUM, "status", "--interval=1ms"], CLUSTER_SPEC=cluster_spec(pools, 0, 0))
        self.assertIn(pools[2][1], status.out())
        for reducer in reducers:
            reducer.popen.terminate()
            self.assertEqual(reducer.wait(60), 0)
            for rank in range(3):
                for event in ("joined", "left"):
                    self.assertRegex(
                        log_of(reducer), rf"INFO .*rank {rank} of 3 at \S*127.0.0.1\S*:\d+ {event}"
                    )

    def test_the_ranks_and_tf_config_leave_out_the_reducers(self):
        pools = [*WORKERS, [f"localhost:{free_port()}"]]
        tasks = dict(zip(["chief", "worker", "ps"], pools, strict=True))
        tf_config = {"cluster": tasks, "task": {"type": "ps", "index": 0}, "job": "{}"}
        self.start([SERVER], TF_CONFIG=json.dumps(tf_config)).wait_for_output("listening on ")
        tf_config["task"] = {"type": "worker", "index": 1, "cloud": "x"}
        for spec in ("", cluster_spec(pools, 1, 1)):
            env, _ = self.environment_under_run(
                CLUSTER_SPEC=spec, TF_CONFIG=json.dumps(tf_config), WORLD_SIZE="4", RANK="3", MASTER_PORT="77"
            )
            wanted = {"WORLD_SIZE": "3", "RANK": "2", "PET_NNODES": "3", "PET_NODE_RANK": "2"}
            wanted |= {"MASTER_ADDR": "localhost", "MASTER_PORT": "77", "PET_MASTER_PORT": "77"}
            wanted |= {"ALLSUM_SERVERS": pools[2][0], "NCCL_NET": "allsum", "NCCL_COLLNET_ENABLE": "1"}
            self.assertEqual({name: env.get(name) for name in wanted}, wanted)
            self.assertEqual(
                json.loads(env["TF_CONFIG"]),
                {**tf_config, "cluster": {"chief": WORKERS[0], "worker": WORKERS[1]}},
            )

    def test_with_n_each_replica_has_that_many_ranks(self):
        command = [ALLSUM, "run", "-n", 2, "--", "sh", "-c", "echo $RANK/$WORLD_SIZE/$LOCAL_RANK/$ALLSUM_JOB"]
        process = self.ends(0, command, CLUSTER_SPEC=cluster_spec(WORKERS, 1, 1), CLOUD_ML_JOB_ID="42")
        self.assertEqual(sorted(process.out().split()), ["4/6/0/vertex-42", "5/6/1/vertex-42"])

    def test_jobs_and_trials_get_names_of_their_own_that_their_replicas_share(self):
        def name(pools, pool, **variables):
            env, _ = self.environment_under_run(CLUSTER_SPEC=cluster_spec(pools, pool, 0), **variables)
            return env["ALLSUM_JOB"]

        launches = [
            (WORKERS, {}),
            ([["localhost:1"], WORKERS[1]], {}),
            (WORKERS, {"CLOUD_ML_JOB_ID": "42", "CLOUD_ML_TRIAL_ID": "1"}),
            (WORKERS, {"CLOUD_ML_JOB_ID": "42", "CLOUD_ML_TRIAL_ID": "2"}),
        ]
        names = [name(pools, 0, **variables) for pools, variables in launches]
        self.assertEqual(names, [name(pools, 1, **variables) for pools, variables in launches])
        self.assertEqual(len(set(names)), len(launches))

    def test_with_no_pool_2_it_runs_with_fast_socket_alone(self):
        for spec in (
            cluster_spec(WORKERS, 0, 0),
            '{"cluster": {"chief": ["a:1"], "ps": [], "other": 3}, "task": {"type": "chief", "index": 0}}',
        ):
            env, log = self.environment_under_run(CLUSTER_SPEC=spec)
            self.assertIn("Fast Socket alone", log)
            self.assertEqual((env["NCCL_NET"], env.get("ALLSUM_SERVERS")), ("allsum", None))

    def test_an_evaluator_only_runs_the_command(self):
        env, _ = self.environment_under_run(CLUSTER_SPEC=cluster_spec([*WORKERS, ["r:1"], ["e:1"]], 3, 0))
        self.assertNotIn("ALLSUM_SERVERS", env)

    def test_line_ends_a_byte_order_mark_and_spacing_change_nothing(self):
        pools = [WORKERS[0], [], [f"localhost:{free_port()}"]]
        self.start_replica(pools)
        spec = json.loads(cluster_spec(pools, 0, 0))
        spread = json.dumps(spec, indent="\t", sort_keys=True)
        seen = []
        for text in (json.dumps(spec), "\ufeff" + spread.replace("\n", "\r\n") + "\r\n", f"  {spread}\n\n"):
            env, _ = self.environment_under_run(CLUSTER_SPEC=text)
            seen.append({**env, "CLUSTER_SPEC": None})
        self.assertEqual(seen, seen[:1] * 3)

    def test_the_derived_token_admits_only_this_job(self):
        pools = [*WORKERS, [f"localhost:{free_port()}"]]
        reducer = self.start_replica(pools, CLOUD_ML_JOB_ID="1")
        ours = {"CLUSTER_SPEC": cluster_spec(pools, 0, 0), "CLOUD_ML_JOB_ID": "1"}
        token = self.environment_under_run(**ours)[0]["ALLSUM_TOKEN"]
        for change in (
            {"CLOUD_ML_JOB_ID": "2"},
            {"CLUSTER_SPEC": cluster_spec([WORKERS[0], ["w1:2222"], pools[2]], 0, 0)},
            {"ALLSUM_TOKEN": "given to the workers only"},
        ):
            self.assertIn("the same token", self.ends(1, [*RUN, "true"], **ours | change).err())
        self.assertRegex(log_of(reducer), r"WARNING refused \S*127.0.0.1")
        self.assertNotIn(token, reducer.err())

    def test_a_given_token_replaces_the_derived_one(self):
        pools = [*WORKERS, [f"localhost:{free_port()}"]]
        self.start_replica(pools, ALLSUM_TOKEN="ours")
        self.ends(0, [*RUN, "true"], CLUSTER_SPEC=cluster_spec(pools, 0, 0), ALLSUM_TOKEN="ours")
        self.ends(1, [*RUN, "true"], CLUSTER_SPEC=cluster_spec(pools, 0, 0))

    def test_the_wait_for_reducers_is_bounded(self):
        pools = [*WORKERS, [f"localhost:{free_port()}", f"127.0.0.1:{free_port()}"]]
        spec = cluster_spec(pools, 0, 0)
        failed = self.ends(1, [*RUN, "true"], CLUSTER_SPEC=spec, ALLSUM_TIMEOUT="200ms")
        self.assertIn(f"(ALLSUM_TIMEOUT) for reducer {pools[2][0]}", failed.err())
        self.start_replica(pools, 0)
        _, log = self.environment_under_run(CLUSTER_SPEC=spec, ALLSUM_TIMEOUT="10")
        self.assertIn(f"WARNING allsum: starting without reducer {pools[2][1]}", log)

    def test_a_broken_spec_gets_one_line_that_names_the_key(self):
        def spec(cluster=None, **task):
            pools = {"workerpool0": ["a:1"], "workerpool2": ["b:1"], **(cluster or {})}
            return json.dumps({"cluster": pools, "task": {"type": "workerpool2", "index": 0, **task}})

        for text, cause in [
            (spec()[:-1], "CLUSTER_SPEC is not JSON"),
            (os.fsdecode(b'{"\xff\n'), "CLUSTER_SPEC is not JSON"),
            ("[" * 50000, "nested"),
            ("[]", "CLUSTER_SPEC is a list"),
            ("{}", "no key cluster"),
            ('{"cluster": {"workerpool0": ["a:1"]}}', "no key task"),
            (spec({"workerpool2": "b:1"}), "cluster.workerpool2 in"),
            (spec({"workerpool2": ["b:1", 7]}), "cluster.workerpool2[1] in"),
            (spec({"workerpool2": ["b:99999"]}), "cluster.workerpool2[0] in"),
            (spec({"workerpool2": ['b"\n:1']}), "cluster.workerpool2[0] in"),
            (spec({"workerpool2": ["b:1", "B:1"]}), "lists a replica twice"),
            (spec({"workerpool0": []}), "no worker under workerpool0"),
            (spec(type="workerpool1"), "task.type in"),
            (spec(type=None), "task.type in"),
            (spec(index=1), "task.index in"),
            (spec(index=0.5), "task.index in"),
        ]:
            with self.subTest(text[:100]):
                server = self.ends(2, [SERVER], CLUSTER_SPEC=text)
                run = self.ends(2, [*RUN, "true"], CLUSTER_SPEC=text)
                self.assertTrue(log_of(server).startswith("ERROR "))
                for said in (log_of(server), run.err().rstrip()):
                    self.assertIn(cause, said)
                    self.assertNotIn("\n", said)
        misplaced = self.ends(2, [SERVER], CLUSTER_SPEC=spec(type="workerpool0"))
        self.assertIn("third worker pool", log_of(misplaced))

    def test_as_process_1_it_exits_0_on_sigterm(self):
        alone = ["unshare", "--pid", "--fork", "--mount-proc"]
        if subprocess.run([*alone, "true"], capture_output=True, check=False).returncode != 0:
            self.skipTest("process namespaces are not allowed here")
        for command in ([SERVER], [*RUN, "false"]):
            parent = self.start_replica([*WORKERS, [f"localhost:{free_port()}"]], 0, [*alone, *command])
            pid = int(Path(f"/proc/{parent.popen.pid}/task/{parent.popen.pid}/children").read_text())
            self.assertRegex(Path(f"/proc/{pid}/status").read_text(), r"NSpid:.*\t1\n")
            os.kill(pid, 15)
            self.assertEqual(parent.wait(60), 0)


class Colocated(Case):
    def test_alone_it_starts_one_reducer(self):
        report = json.loads(self.ends(0, [ALLSUM, "run", "--colocate", "-n", 2, "--", *BENCH]).out())
        self.assertEqual((len(report["reducers"]), report["wrong"]), (1, 0))

    def test_on_a_cluster_the_workers_join_the_pool(self):
        hosts = own_loopback_hosts(2)
        spare = f"localhost:{free_port()}"
        pools = [[f"{hosts[0]}:2222"], [f"{hosts[1]}:2222"], [spare]]
        self.start([SERVER], CLUSTER_SPEC=cluster_spec(pools, 2, 0))
        command = [ALLSUM, "run", "--colocate", "-n", 2, "--", *BENCH]
        workers = [self.start(command, CLUSTER_SPEC=cluster_spec(pools, pool, 0)) for pool in (0, 1)]
        report = json.loads(finish(workers, 120)[0])
        self.assertEqual((report["workers"], report["wrong"]), (4, 0))
        used = {reducer["address"] for reducer in report["reducers"] if reducer["bytes_sent"] > 0}
        self.assertEqual(used, {f"{hosts[0]}:29600", f"{hosts[1]}:29600", spare})

    def test_of_a_launchers_ranks_on_one_machine_only_the_first_starts_it(self):
        job = {"ALLSUM_SERVERS": own_loopback_hosts(1)[0], "ALLSUM_JOB": "j", "SLURM_NTASKS": "3"}
        command = [ALLSUM, "run", "--colocate", "--", *BENCH]
        ranks = [self.start(command, SLURM_PROCID=rank, SLURM_LOCALID=rank, **job) for rank in "012"]
        self.assertEqual(json.loads(finish(ranks, 120)[0])["wrong"], 0)

    def test_a_mistake_is_named(self):
        command = [ALLSUM, "run", "--colocate", "--", "true"]
        self.assertIn("machines in ALLSUM_SERVERS", self.ends(2, command, RANK="1", WORLD_SIZE="2").err())
        self.assertIn(
            "cannot listen", self.ends(1, command, ALLSUM_SERVERS=self.start_reducer().address).err()
        )


if __name__ == "__main__":
    unittest.main()
