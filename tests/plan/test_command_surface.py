"""The released flags, JSON keys and exit statuses. Later releases may add to these, and must keep them."""

import json
import re
import signal
import socket

from command import ALLSUM, bench, plan, run

from support.processes import wait_until

FLAGS = {
    "run": "-n --ranks --reducers --colocate --grace --keep-going",
    "status": "--servers --token-file --watch --interval --timeout --json",
    "plan": """--workers --worker-type --worker-gbps --worker-price --reducers --reducer-type --reducer-gbps
        --reducer-price --latency --bytes --params --model --dtype --step-time --compute-time --overlap --goal
        --wire --calibrate --machines --list-machines --json --emit --html --parallelism
        --param-dtype --backend --spot --spot-reducers --no-own-reducers --ring-gbps --worker-cpus
        --worker-gpus --reducer-cpus""",
    "bench": """--workers --reducers --servers --cuda --collective --sizes --in-place --seed --json --model
        --bucket-size --buckets --compute-time --duration --jobs --link-gbps --no-probe --html --wire
        -b --minbytes -e --maxbytes -i --stepbytes -f --stepfactor -d --datatype -o --op -r --root -n --iters
        -w --warmup_iters -m --agg_iters -N --run_cycles -c --check -z --blocking -a --average -T --timeout
        -J --output_file -t --nthreads -g --ngpus -p --parallel_init -G --cudagraph -R --local_register
        -C --report_cputime""",
}


def has(found, names):
    assert sorted(found) == sorted(names.split())


def test_flags():
    for command, flags in FLAGS.items():
        declared = re.findall(r"^ +(-[\w-]+)(?:, *(-[\w-]+))?", run(f"{command} --help").stdout, re.M)
        has([name for names in declared for name in names if name], f"-h --help {flags}")


def test_bench():
    report = bench("--workers 2 -n 1 --buckets 4K")
    has(
        report,
        "version workers jobs machines gpus_per_node own_pool iters warmup_iters agg_iters wrong "
        "avg_busbw reducers generator replay results wire",
    )
    has(report["reducers"][0], "address bytes_sent bytes_received share")
    has(report["generator"], "is_bottleneck limit cpu_share gbps reducers_alone")
    has(report["replay"], "name compute_seconds buckets")
    has(report["replay"]["buckets"][0], "size gap_seconds")
    row = report["results"][0]
    has(row, "collective size count type redop root out_of_place in_place step wire")
    times = "mean_seconds p50_seconds p99_seconds iterations"
    has(row["in_place"], f"{times} algbw busbw wire_bytes pool_gbps wrong reducers jobs")
    has(row["in_place"]["jobs"][0], times)


def test_plan():
    found = plan("--workers 8 --worker-type a2-highgpu-8g --bytes 1G")
    has(
        found,
        "reducers allreduce_seconds ring_seconds use_pool advice bottleneck reducers_for_full_links "
        "workers worker_type worker_gbps worker_price reducer_type reducer_gbps reducer_price "
        "latency_seconds bytes compute_seconds overlap pools cheapest notes wire wire_bytes "
        "reducers_for_exact_time ring_gbps worker_spot reducer_spot currency parallelism weight_bytes job",
    )
    assert found["job"].pop("backend") == "nccl"
    has(found["pools"], "ring dedicated colocated mixed")
    for pool in (*found["pools"].values(), found["cheapest"], found["job"]):
        has(
            pool,
            "kind reducers allreduce_seconds step_seconds step_seconds_one_lost bottleneck cost_per_hour "
            "cost_per_step break_even_speedup break_even_compute_seconds is_usable "
            "worker_cores reducer_cores",
        )


def test_status(processes):
    pool = processes.start_pool(1).env
    # Rank 1 computes for ten minutes, so rank 0's call waits.
    rank = 'exec "$0" bench --buckets 4K --compute-time ${RANK}0m'
    processes.start([ALLSUM, "run", "-n", 2, "--", "sh", "-c", rank, ALLSUM], pool)

    def report_of_a_wait():
        status = processes.run([ALLSUM, "status", "--json", "--interval", "200ms", "--timeout", 60], pool)
        report = json.loads(status.out())
        return any(job["waiting"] for job in report["jobs"]) and report

    report = wait_until("a call to wait", report_of_a_wait)
    has(report, "reducers jobs")
    has(
        report["reducers"][0],
        "address reachable version uptime_seconds threads jobs received_bytes_per_second "
        "sent_bytes_per_second memory_reserved_bytes memory_limit_bytes view_changes refusals",
    )
    (job,) = report["jobs"]
    del job["gain"]
    (group,) = job.pop("groups")
    assert group.keys() == job.keys()
    has(
        job,
        "name state world_size reducers reducers_in_use calls calls_per_second bytes_per_second "
        "straggler waiting first_non_finite latest_non_finite absent lost silent ranks "
        "generation departed joiners join_name is_joiner",
    )
    has(job["waiting"], "call description seconds ranks group")
    has(job["ranks"][0], "rank host wait_seconds recent_wait_share")


def test_the_gain_in_the_status_and_at_the_end_of_a_run(processes):
    pool = processes.start_pool(1).env
    command = [ALLSUM, "run", "-n", 2, "--", ALLSUM, "bench", "--sizes", "1M"]
    last_line = processes.run([*command, "-n", 2], pool).err().splitlines()[-1]
    assert re.fullmatch(r"allsum: calls reached [\d.]+ [MG]bit/s, paced by .*; no estimate.*", last_line)
    processes.start([*command, "--duration", "5m"], pool)

    def gain():
        status = processes.run([ALLSUM, "status", "--json", "--interval", "200ms", "--timeout", 60], pool)
        return next((job["gain"] for job in json.loads(status.out())["jobs"] if job["gain"]), None)

    has(wait_until("a gain", gain), "bytes_per_second pace reducer estimate_over_ring is_upper_bound")


def test_status_of_a_reducer_that_is_not_there():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run(f"status --json --servers 127.0.0.1:{closed.getsockname()[1]}", status=1)
    has(json.loads(result.stdout)["reducers"][0], "address reachable error")


def test_status_derives_no_token_for_the_users_own_pool(processes):
    spec = {"cluster": {"workerpool0": ["localhost:2222"]}, "task": {"type": "workerpool0", "index": 0}}
    env = {**processes.start_pool(1).env, "CLUSTER_SPEC": json.dumps(spec)}
    processes.run([ALLSUM, "status", "--interval", "1ms", "--timeout", 60], env)


def test_run_dies_of_the_interrupt_that_ended_its_ranks(processes):
    """Only then does a shell leave the script or loop that started it."""
    for trap, status in (("", -signal.SIGINT), ("trap 'exit 3' INT;", 3)):
        command = ["env", "--default-signal=INT", ALLSUM, "run", "-n", 1, "--", "sh", "-c"]
        job = processes.start([*command, f"{trap} echo started; sleep 300 & wait"])
        job.wait_for_output("started")
        job.popen.send_signal(signal.SIGINT)
        assert job.wait() == status
