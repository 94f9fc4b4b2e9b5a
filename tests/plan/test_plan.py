"""allsum plan's figures and advice, against limits that are worked out here in other ways."""

import json
import math
import random
import re

import pytest
import yaml
from command import MARKUP, HtmlReport, plan, refused, run, saved
from pytest import approx

from support.paths import REPOSITORY

A100 = "--worker-type a2-highgpu-8g --reducer-type n1-highcpu-16"
LINK = 1e9 * 8 / (10e9 * 0.99)  # seconds for 1e9 bytes at 10 Gbit/s, less TCP's headers
TEN_GBIT = "--bytes 1000000000 --worker-gbps 10 --latency 0"
# With six reducers an all-reduce takes 8/6 of 0.81 s, which is 1.08 s.
HIDDEN_BY_SIX = f"{TEN_GBIT} --workers 8 --worker-price 1 --reducer-price 0.3 --compute-time 1.1 --overlap 1"


def best_split(workers, colocated, pool_links):
    """The least time over S/B, by a search over the share that each colocated reducer takes."""

    def time(share):
        worker = (1 - share) + (workers - 1) * share
        return max(worker, workers * (1 - colocated * share) / pool_links)

    return min(time(step / 20_000 / colocated) for step in range(20_001))


def test_googles_published_sizes():
    for workers, reducers in ((5, 16), (8, 25)):
        for cluster in (A100, "--worker-gbps 100 --reducer-gbps 32", "--worker-type a2-megagpu-16g"):
            found = plan(f"--workers {workers} {cluster} --params 340M --dtype bf16")
            assert (found["reducers"], found["bytes"]) == (reducers, 680_000_000)
            assert found["use_pool"]
    assert found["reducer_type"] == "n1-highcpu-16"


def test_rounding_adds_no_reducer():
    assert plan("--workers 3 --worker-gbps 0.1 --reducer-gbps 0.1 --bytes 1G")["reducers"] == 3


def test_times_of_every_kind_of_pool():
    choose = random.Random(9)
    for _ in range(20):
        n, rate = choose.randint(3, 40), choose.choice([2.5, 4, 10])
        k = choose.randint(2, n - 1)
        pools = plan(f"{TEN_GBIT} --workers {n} --reducers {k} --reducer-gbps {rate}")["pools"]
        for kind in ("ring", "colocated"):
            assert pools[kind]["allreduce_seconds"] == approx(LINK * 2 * (n - 1) / n)
        assert pools["dedicated"]["allreduce_seconds"] == approx(LINK * n * 10 / (k * rate))
        assert pools["dedicated"]["step_seconds_one_lost"] == approx(LINK * n * 10 / ((k - 1) * rate))
        assert pools["dedicated"]["bottleneck"] == "reducer links"
        assert pools["mixed"]["allreduce_seconds"] == approx(LINK * best_split(n, n, k * rate / 10), 1e-3)
        assert pools["mixed"]["step_seconds_one_lost"] == approx(
            LINK * best_split(n, n, (k - 1) * rate / 10), 1e-3
        )


def test_spare_reducers_add_no_speed_but_cover_a_loss():
    found = plan(f"{TEN_GBIT} --workers 4 --reducers 5")
    assert "or 4 for the same speed" in found["advice"]
    pool = found["pools"]["dedicated"]
    assert pool["allreduce_seconds"] == approx(LINK)
    assert pool["step_seconds_one_lost"] == approx(LINK)
    assert pool["bottleneck"] == "worker links"


def test_unequal_reducers():
    found = plan(f"{TEN_GBIT} --workers 4 --reducer-gbps 2x5+20")
    assert found["reducers"] == 3
    assert found["allreduce_seconds"] == approx(LINK * 40 / 30)
    assert found["pools"]["dedicated"]["step_seconds_one_lost"] == approx(LINK * 40 / 10)


def test_small_calls_count_hops():
    found = plan("--workers 8 --worker-gbps 100 --bytes 4 --latency 2ms")
    assert found["allreduce_seconds"] == approx(0.004, 1e-3)
    assert found["ring_seconds"] == approx(0.028, 1e-3)
    assert found["bottleneck"] == "latency"


def test_no_pool_is_larger_than_a_job_can_use():
    found = plan("--workers 64 --worker-type a3-highgpu-8g --params 7B")
    assert (found["reducers"], found["reducers_for_full_links"]) == (1024, 1600)


@pytest.mark.parametrize(
    ("cause", "reducers", "flags"),
    [
        ("two workers", 7, f"--workers 2 {A100} --bytes 1G"),
        ("but one of 8. With 4 reducers", 4, f"{TEN_GBIT} --workers 8 --reducers 4"),
        ("but one of 6.", 8, HIDDEN_BY_SIX),
        ("costs more", 25, f"--workers 8 {A100} --params 340M --step-time 3s"),
        ("costs more", 8, f"{TEN_GBIT} --workers 8 --worker-price 1 --reducer-price 0.76"),
        ("Compute", 8, f"{TEN_GBIT} --workers 8 --compute-time 3 --overlap 60%"),
    ],
)
def test_advice_against_a_pool(cause, reducers, flags):
    found = plan(flags)
    assert (found["use_pool"], found["reducers"]) == (False, reducers)
    assert cause in found["advice"]
    assert "Do not use" in run("plan " + flags).stdout


def test_a_pool_that_only_just_pays():
    assert plan(f"{TEN_GBIT} --workers 8 --worker-price 1 --reducer-price 0.74")["use_pool"]
    found = plan(HIDDEN_BY_SIX + " --goal cheapest")
    assert (found["use_pool"], found["reducers"]) == (True, 6)


def test_costs():
    found = plan(
        f"{TEN_GBIT} --workers 8 --worker-price 30 --reducer-price 1.5 --compute-time 1 --overlap .5"
    )
    pool = found["pools"]["dedicated"]
    assert pool["step_seconds"] == approx(0.5 + LINK)
    assert pool["cost_per_hour"] == approx(252)
    assert pool["cost_per_step"] == approx(252 * (0.5 + LINK) / 3600)
    assert pool["break_even_speedup"] == approx(1.05)


def test_a_tiny_cost_has_no_exponent():
    text = run("plan --workers 4 --worker-gbps 100 --bytes 4 --worker-price 0.1 --reducer-price 0.1").stdout
    assert " 0.0000333 " in text


def test_todays_step_time_is_the_rings():
    for overlap in (0, 0.3, 0.9, 1):
        found = plan(f"{TEN_GBIT} --workers 8 --step-time 2s --overlap {overlap}")
        assert found["pools"]["ring"]["step_seconds"] == approx(2)


def test_costs_are_equal_at_break_even():
    for overlap, price in ((0, 1), (0.3, 6), (0.7, 1), (1, 2)):
        flags = f"{TEN_GBIT} --workers 8 --worker-price 10 --reducer-price {price} --overlap {overlap}"
        compute = plan(f"{flags} --compute-time 1")["pools"]["dedicated"]["break_even_compute_seconds"]
        pools = plan(f"{flags} --compute-time {compute:.9f}")["pools"]
        assert pools["dedicated"]["cost_per_step"] == approx(pools["ring"]["cost_per_step"])


@pytest.mark.parametrize(
    ("wire", "dtype", "share"),
    [
        ("int8", "fp32", 34 / 128),
        ("int8", "bf16", 34 / 64),
        ("int8", "fp16", 34 / 64),
        ("bf16", "fp32", 1 / 2),
        ("fp16", "fp32", 1 / 2),
        ("fp16", "bf16", 1),
        ("int8", "fp8", 1),
        ("int8", "fp64", 1),
    ],
)
def test_a_wire_narrows_what_the_pools_carry_and_not_the_ring(wire, dtype, share):
    flags = f"{TEN_GBIT} --workers 32 --dtype {dtype} --step-time 2s"
    exact, found = plan(flags), plan(f"{flags} --wire {wire}")
    assert (found["bytes"], found["wire_bytes"], found["reducers"]) == (1e9, 1e9 * share, 32)
    assert found["wire"] == (wire if share < 1 else "exact")
    assert found["pools"]["ring"] == exact["pools"]["ring"]
    for kind in ("dedicated", "colocated", "mixed"):
        for key, compute in (("allreduce_seconds", 0), ("step_seconds_one_lost", found["compute_seconds"])):
            assert found["pools"][kind][key] - compute == approx(
                share * (exact["pools"][kind][key] - compute)
            )
    assert found["reducers_for_exact_time"] == math.ceil(32 * share)


def test_what_a_plan_says_of_its_wire():
    def text(flags, **variables):
        return " ".join(run(f"plan --workers 8 {A100} {flags}", **variables).stdout.split())

    assert "a pool of 7 is as fast" in text("--params 340M --wire int8")
    assert "leaves bfloat16 exact" in text("--params 340M --dtype bf16 --wire fp16")
    assert "leaves calls under 64 KiB exact" in text("--bytes 65535 --wire int8")
    assert "int8 needs" in text("--bytes 64K --wire int8")
    assert "as bf16 in calls from a few MiB" in text("--bytes 64K --wire bf16")
    assert (
        text("--bytes 1G", ALLSUM_WIRE="int8").replace(text("--bytes 1G"), "").endswith("only with --wire.")
    )
    assert "colocated" in plan(f"{TEN_GBIT} --workers 2 --wire int8")["advice"]
    refused("--wire", f"plan --workers 4 {TEN_GBIT} --wire fp8")


def test_questions_that_have_no_answer():
    refused("--workers", "plan")
    refused("needs no pool", f"plan --workers 1 {A100} --bytes 1G")
    refused("--worker-gbps", "plan --workers 4 --bytes 1G")
    refused("--params", f"plan --workers 4 {A100}")
    refused("not both", f"plan --workers 4 {TEN_GBIT} --params 1M")
    refused("not both", f"plan --workers 4 {A100} --params 1M --model gpt-2")
    refused("alone takes 1.21 s", f"plan --workers 4 {TEN_GBIT} --step-time 1s")
    refused("--overlap", f"plan --workers 4 {TEN_GBIT} --overlap 0.5")
    refused("lists 2 reducers", f"plan --workers 4 {TEN_GBIT} --reducer-gbps 1+2 --reducers 3")
    refused("/nonexistent/a.html", f"plan --workers 4 {TEN_GBIT} --html /nonexistent/a.html", status=1)


def measured(tmp_path, machines, alone=()):
    """Four workers and two reducers: 200 us a call, and 4 Gbit/s for a worker on top of that."""
    rows = [(1024, 0.0002), (500_000_000, 1.0002)]
    report = {
        **{"workers": 4, "jobs": 1, "machines": machines, "reducers": [{"bytes_sent": 1}] * 2},
        "generator": {
            "limit": "link",
            "is_bottleneck": bool(alone),
            "reducers_alone": [{"gbps": g} for g in alone],
        },
        "results": [
            {"collective": "all-reduce", "in_place": {"wire_bytes": b, "p50_seconds": s}} for b, s in rows
        ],
    }
    return saved(tmp_path, json.dumps(report), "bench.json")


def test_only_the_side_that_was_the_limit_changes(tmp_path):
    found = plan("--bytes 1G --worker-gbps 10 --reducer-gbps 10 --calibrate", measured(tmp_path, 4))
    assert found["reducer_gbps"] == approx(8 / 0.99)
    assert found["latency_seconds"] == approx(100e-6)
    assert (found["worker_gbps"], found["reducers"]) == (10, 5)
    found = plan("--bytes 1G --worker-gbps 5 --reducer-gbps 100 --calibrate", measured(tmp_path, 4))
    assert found["worker_gbps"] == approx(4 / 0.99)
    assert found["reducer_gbps"] == 100
    assert "If the pool held" in " ".join(plan("--bytes 1G --calibrate", measured(tmp_path, 4))["notes"])


def test_a_generator_says_nothing_about_workers(tmp_path):
    flags = f"--workers 8 {A100} --bytes 1G --calibrate {measured(tmp_path, 1, alone=(14, 16))}"
    found, text = plan(flags), run(f"plan {flags}").stdout
    assert found["reducer_gbps"] == approx(15 / 0.99)
    assert (found["worker_gbps"], found["reducers"]) == (100, 53)
    assert "generator was the bottleneck" in " ".join(found["notes"])
    assert text.index("generator was the bottleneck") < text.index("53 reducers")


def test_other_files(tmp_path):
    refused("line 2", "plan --bytes 1G --calibrate", saved(tmp_path, '{"workers": 4,\n oops'))
    refused('"workers"', "plan --bytes 1G --calibrate", saved(tmp_path, "[]"))


V100 = "--workers 5 --worker-type n1-standard-16+2xv100 --reducer-type n1-highcpu-8 --bytes 1G"


def vertex(flags, *rest):
    return yaml.safe_load(run("plan --emit vertex " + flags, *rest).stdout)["workerPoolSpecs"]


def kubernetes(flags, *rest):
    documents = yaml.safe_load_all(run("plan --emit kubernetes " + flags, *rest).stdout)
    specs = {document["kind"]: document["spec"] for document in documents}
    return specs["Deployment"], specs["Job"]


def test_vertex():
    pools = vertex(V100)
    assert [pool["replicaCount"] for pool in pools] == [1, 4, 10]
    gpus = {"machineType": "n1-standard-16", "acceleratorType": "NVIDIA_TESLA_V100", "acceleratorCount": 2}
    assert [pool["machineSpec"] for pool in pools] == [gpus, gpus, {"machineType": "n1-highcpu-8"}]
    assert "--nproc-per-node=2" in pools[1]["containerSpec"]["args"]
    assert "allsum-server" in pools[2]["containerSpec"]["imageUri"]


def test_kubernetes():
    pool, job = kubernetes(V100)
    assert (pool["replicas"], job["completions"], job["parallelism"]) == (10, 5, 5)
    pods = [spec["template"]["spec"] for spec in (pool, job)]
    assert [[*pod["nodeSelector"].values()] for pod in pods] == [["n1-highcpu-8"], ["n1-standard-16"]]
    reducer, trainer = (pod["containers"][0] for pod in pods)
    assert reducer["resources"]["requests"] == {"cpu": "7", "memory": "4Gi"}
    assert trainer["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert {"--nnodes=5", "--nproc-per-node=2"} <= set(trainer["args"])
    servers = {variable["name"]: variable.get("value") for variable in trainer["env"]}["ALLSUM_SERVERS"]
    assert servers == "allsum"


def test_a_job_file_sets_the_wire_and_says_what_nccl_makes_of_it():
    setting = {"name": "ALLSUM_WIRE", "value": "int8"}
    pools = vertex(f"{V100} --wire int8")
    assert [pool["containerSpec"].get("env") for pool in pools] == [[setting], [setting], None]
    assert setting in kubernetes(f"{V100} --wire int8")[1]["template"]["spec"]["containers"][0]["env"]
    for dtype, words in (
        ("fp32", "a few MiB, and an all-reduce then takes 404 ms"),
        ("bf16", "takes 808 ms"),
    ):
        result = run(f"plan --emit kubernetes --workers 4 {TEN_GBIT} --wire int8 --dtype {dtype}")
        assert words in result.stdout and words in result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--workers 2", "leaves two nodes on the ring"),
        ("--workers 8 --reducers 4", "only with the workers' own reducers"),
        ("--workers 8 --reducers 5", None),
    ],
)
def test_the_plan_says_where_the_plugins_vote_would_not_take_a_pool(flags, words):
    said = run(f"plan --emit kubernetes {flags} {TEN_GBIT} --wire bf16").stderr
    assert words in said if words else "as bf16" in said and "votes" not in said


def test_plain_figures_leave_the_types_open():
    assert vertex(f"--workers 3 {TEN_GBIT}")[2]["machineSpec"]["machineType"] == "REDUCER_MACHINE_TYPE"
    assert "nodeSelector" not in kubernetes(f"--workers 3 {TEN_GBIT}")[0]["template"]["spec"]


def test_advice_against_is_not_lost():
    result = run(f"plan --emit vertex --workers 2 {TEN_GBIT}")
    assert "Do not use" in result.stderr
    assert "Do not use" in result.stdout


@pytest.mark.parametrize(
    ("platform", "flags", "names"),
    [("vertex", "--workers 8", ["job"]), ("kubernetes", "--workers 4 --reducers 4", ["pool", "job"])],
)
def test_an_examples_own_plan_gives_it_back(platform, flags, names):
    emitted = run(f"plan --emit {platform} {flags} {A100} --bytes 1G").stdout
    assert "# plan:" not in emitted
    emitted = re.sub("nodeSelector: .*", "nodeSelector: {}", emitted).replace("STANDARD", "SPOT")
    example = "---\n".join((REPOSITORY / f"deploy/{platform}/{name}.yaml").read_text() for name in names)
    assert list(yaml.safe_load_all(emitted)) == list(yaml.safe_load_all(example))


@pytest.mark.parametrize("name", [MARKUP, "no", "12", "{gpus}", "a: [b # \\ replicaCount: 3"])
def test_a_name_stays_text(tmp_path, name):
    types = saved(tmp_path, 'name,gbps,price\n"{}",10,1'.format(name.replace('"', '""')))
    flags = ("--workers 4 --bytes 1G --machines", types, "--worker-type", name, "--html", tmp_path / "a.html")
    assert [pool["machineSpec"]["machineType"] for pool in vertex(*flags)] == [name] * 3
    for spec in kubernetes(*flags):
        assert [*spec["template"]["spec"]["nodeSelector"].values()] == [name]
    assert name in HtmlReport(tmp_path / "a.html", charts=4).text


def test_the_charts_mark_the_advice(tmp_path):
    for flags, mark in (
        (f"--workers 8 {A100} --bytes 1G", "25"),
        ("--workers 2 --worker-gbps 1 --bytes 1", "no pool"),
    ):
        run(f"plan {flags} --latency 0 --html", tmp_path / "a.html")
        text = HtmlReport(tmp_path / "a.html", charts=4).text
        assert f"recommended: {mark}" in text and "a worker's link" in text
