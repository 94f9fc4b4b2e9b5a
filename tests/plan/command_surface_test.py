"""The released flags, JSON keys and exit statuses. Later releases may add to these, and must keep them."""

import json
import os
import re
import signal
import socket
import subprocess
import time
import unittest

from command import ALLSUM, PROGRAMS, CommandTest

FLAGS = {
    "run": "-n --ranks --reducers --colocate --grace",
    "status": "--servers --watch --interval --timeout --json",
    "plan": """--workers --worker-type --worker-gbps --worker-price --reducers --reducer-type --reducer-gbps
        --reducer-price --latency --bytes --params --model --dtype --step-time --compute-time --overlap --goal
        --calibrate --machines --list-machines --json --emit --html""",
    "bench": """--workers --reducers --servers --cuda --collective --sizes --in-place --seed --json --model
        --bucket-size --buckets --compute-time --duration --jobs --link-gbps --no-probe --html
        -b --minbytes -e --maxbytes -i --stepbytes -f --stepfactor -d --datatype -o --op -r --root -n --iters
        -w --warmup_iters -m --agg_iters -N --run_cycles -c --check -z --blocking -a --average -T --timeout
        -J --output_file -t --nthreads -g --ngpus -p --parallel_init -G --cudagraph -R --local_register
        -C --report_cputime""",
}


class Surface(CommandTest):
    def has(self, found, names):
        self.assertCountEqual(found, names.split())

    def start(self, *command, **options):
        process = self.enterContext(subprocess.Popen(command, text=True, **options))
        self.addCleanup(process.kill)
        return process

    def test_flags(self):
        for command, flags in FLAGS.items():
            declared = re.findall(r"^ +(-[\w-]+)(?:, *(-[\w-]+))?", self.output(f"{command} --help"), re.M)
            self.has([name for names in declared for name in names if name], f"-h --help {flags}")

    def test_bench(self):
        report = self.bench("--workers 2 -n 1 --buckets 4K")
        self.has(
            report,
            "version workers jobs machines gpus_per_node own_pool iters warmup_iters agg_iters wrong "
            "avg_busbw reducers generator replay results",
        )
        self.has(report["reducers"][0], "address bytes_sent bytes_received share")
        self.has(report["generator"], "is_bottleneck limit cpu_share gbps reducers_alone")
        self.has(report["replay"], "name compute_seconds buckets")
        self.has(report["replay"]["buckets"][0], "size gap_seconds")
        row = report["results"][0]
        self.has(row, "collective size count type redop root out_of_place in_place step")
        times = "mean_seconds p50_seconds p99_seconds iterations"
        self.has(row["in_place"], f"{times} algbw busbw wire_bytes pool_gbps wrong reducers jobs")
        self.has(row["in_place"]["jobs"][0], times)

    def test_plan(self):
        plan = self.plan("--workers 8 --worker-type a2-highgpu-8g --bytes 1G")
        self.has(
            plan,
            "reducers allreduce_seconds ring_seconds use_pool advice bottleneck reducers_for_full_links "
            "workers worker_type worker_gbps worker_price reducer_type reducer_gbps reducer_price "
            "latency_seconds bytes compute_seconds overlap pools cheapest notes",
        )
        self.has(plan["pools"], "ring dedicated colocated mixed")
        for pool in (*plan["pools"].values(), plan["cheapest"]):
            self.has(
                pool,
                "kind reducers allreduce_seconds step_seconds step_seconds_one_lost bottleneck cost_per_hour "
                "cost_per_step break_even_speedup break_even_compute_seconds",
            )

    def start_reducer(self):
        reducer = self.start(PROGRAMS / "allsum-server", "--listen", "127.0.0.1:0", stderr=subprocess.PIPE)
        return next(found[1] for line in reducer.stderr if (found := re.search(r"listening on (\S+)", line)))

    def test_status(self):
        address = self.start_reducer()
        # Rank 1 computes for ten minutes, so rank 0's call waits.
        bench = 'exec "$0" bench --buckets 4K --compute-time ${RANK}0m'
        pool = {**os.environ, "ALLSUM_SERVERS": address}
        self.start(
            ALLSUM, "run", "-n", "2", "--", "sh", "-c", bench, ALLSUM, env=pool, stdout=subprocess.PIPE
        )
        deadline, report = time.monotonic() + 120, {"jobs": []}
        while not any(job["waiting"] for job in report["jobs"]):
            self.assertLess(time.monotonic(), deadline, report)
            report = json.loads(self.output("status --json --interval 200ms --timeout 60 --servers", address))
        self.has(report, "reducers jobs")
        self.has(
            report["reducers"][0],
            "address reachable version uptime_seconds threads jobs received_bytes_per_second "
            "sent_bytes_per_second memory_reserved_bytes memory_limit_bytes view_changes refusals",
        )
        (job,) = report["jobs"]
        self.has(
            job,
            "name state world_size reducers reducers_in_use calls calls_per_second bytes_per_second "
            "straggler waiting first_non_finite latest_non_finite absent lost silent ranks",
        )
        self.has(job["waiting"], "call description seconds ranks")
        self.has(job["ranks"][0], "host wait_seconds recent_wait_share")

    def test_status_of_a_reducer_that_is_not_there(self):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            result = self.attempt(f"status --json --servers 127.0.0.1:{closed.getsockname()[1]}")
        self.assertEqual(result.returncode, 1)
        self.has(json.loads(result.stdout)["reducers"][0], "address reachable error")

    def test_status_derives_no_token_for_the_users_own_pool(self):
        spec = {"cluster": {"workerpool0": ["localhost:2222"]}, "task": {"type": "workerpool0", "index": 0}}
        env = {**os.environ, "ALLSUM_SERVERS": self.start_reducer(), "CLUSTER_SPEC": json.dumps(spec)}
        command = [ALLSUM, "status", "--interval", "1ms", "--timeout", "60"]
        status = self.start(*command, env=env, stdout=subprocess.PIPE)
        self.assertEqual(status.wait(120), 0, status.stdout.read())

    def test_run_dies_of_the_interrupt_that_ended_its_ranks(self):
        """Only then does a shell leave the script or loop that started it."""
        for trap, status in (("", -signal.SIGINT), ("trap 'exit 3' INT;", 3)):
            command = ["env", "--default-signal=INT", ALLSUM, "run", "-n", "1", "--", "sh", "-c"]
            run = self.start(*command, f"{trap} echo; sleep 300 & wait", stdout=subprocess.PIPE)
            run.stdout.readline()
            run.send_signal(signal.SIGINT)
            self.assertEqual(run.wait(120), status)


if __name__ == "__main__":
    unittest.main()
