"""allsum plan's figures and advice, against limits that are worked out here in other ways."""

import collections
import itertools
import json
import math
import random

import pytest
from command import HtmlReport, plan, refused, run, saved
from pytest import approx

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
        for cluster in (A100, "--worker-gbps 100 --reducer-gbps 32", "--worker-type a2-ultragpu-8g"):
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
    found = plan("--workers 512 --worker-type a2-highgpu-8g --params 7B")
    assert (found["reducers"], found["reducers_for_full_links"]) == (1024, 1600)


@pytest.mark.parametrize(
    ("cause", "reducers", "flags"),
    [
        ("two workers", 7, f"--workers 2 {A100} --bytes 1G"),
        ("but one of 8. With 4 reducers", 4, f"{TEN_GBIT} --workers 8 --reducers 4 --no-own-reducers"),
        ("but one of 6.", 8, f"{HIDDEN_BY_SIX} --no-own-reducers"),
        ("on all the cards 477 ms", 50, "--workers 8 --worker-type a3-highgpu-8g --model 7b"),
        ("no CollNet for over 8 GPUs", 25, "--workers 8 --worker-type a2-megagpu-16g --bytes 1G"),
        ("only all-reduce", 8, f"{TEN_GBIT} --workers 8 --parallelism fsdp --backend nccl"),
        ("several cards", 8, f"{TEN_GBIT} --workers 8 --ring-gbps 11"),
        ("under 64 KiB", 8, "--workers 8 --worker-gbps 10 --bytes 63K"),
        ("but one of 8. A program on NCCL", 1, f"{TEN_GBIT} --workers 8 --reducers 1"),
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
    found = plan(HIDDEN_BY_SIX + " --goal cheapest --no-own-reducers")
    assert (found["use_pool"], found["reducers"]) == (True, 6)


def test_the_advice_counts_the_own_reducers_and_the_headline_keys_do_not():
    found = plan(f"{TEN_GBIT} --workers 8 --reducers 4")
    assert (found["use_pool"], found["reducers"], found["allreduce_seconds"]) == (True, 4, approx(2 * LINK))
    assert found["job"]["kind"] == "mixed" and "beside the workers' own" in found["advice"]
    assert found["job"]["allreduce_seconds"] == approx(LINK * best_split(8, 8, 4), 1e-3)
    cheapest = min(range(1, 9), key=lambda k: (8 + 0.3 * k) * max(1.1, LINK * best_split(8, 8, k)))
    assert plan(f"{HIDDEN_BY_SIX} --goal cheapest")["reducers"] == cheapest < 6
    free = plan(f"{HIDDEN_BY_SIX} --goal cheapest --wire int8")
    assert (free["use_pool"], free["job"]["kind"], free["job"]["reducers"]) == (False, "colocated", 0)


def test_no_saving_is_shown_that_the_backend_cannot_give():
    flags = "--workers 8 --worker-type a2-megagpu-16g --bytes 1G"
    found, text = plan(flags), run(f"plan {flags}").stdout
    assert found["cheapest"]["kind"] == found["job"]["kind"] == "ring"
    assert not found["pools"]["dedicated"]["is_usable"]
    assert "not on NCCL" in text and "Break-even" not in text and "cheaper" not in text
    for way_out in ("--backend allsum", "--parallelism hybrid"):
        assert plan(f"{flags} {way_out}")["use_pool"]


def fsdp_by_counting(n, pool_links, own_share, weights):
    """A step's time over S/B, by following each part of each call from sender to receiver."""
    shares = {"pool": 1 - n * own_share, **dict.fromkeys(range(n), own_share)}

    def time(roots, gathers, scatters):
        load = collections.Counter()
        for root, (reducer, share) in itertools.product(roots, shares.items()):
            hops = [(root, reducer, gathers), (reducer, root, scatters)]
            hops += [(reducer, other, gathers) for other in range(n) if other != root]
            hops += [(other, reducer, scatters) for other in range(n)]
            for sender, receiver, size in hops:
                for end in (
                    ((sender, "up"), (receiver, "down")) if sender != receiver and share > 1e-9 else ()
                ):
                    load[end] += size * share / n / (pool_links if end[0] == "pool" else 1)
        return max(load.values())

    # Hosts take turns to gather in the forward pass.
    return sum(time([root], weights, 0) for root in range(n)) + time(range(n), weights, 1)


@pytest.mark.parametrize(("n", "k"), [(3, 1), (4, 4), (8, 3), (16, 15)])
@pytest.mark.parametrize(
    ("dtypes", "weights"), [("", 1), ("--param-dtype bf16", 0.5), ("--dtype fp8 --param-dtype fp32", 4)]
)
def test_fsdp(n, k, dtypes, weights):
    found = plan(f"{TEN_GBIT} --workers {n} --reducers {k} --parallelism fsdp {dtypes}")
    # The share that makes a worker's link as busy in an all-reduce as its best split.
    share = (best_split(n, n, k) - 1) / (n - 2)
    assert found["ring_seconds"] == approx(LINK * (2 * weights + 1) * (n - 1) / n)
    assert found["allreduce_seconds"] == approx(LINK * fsdp_by_counting(n, k, 0, weights))
    assert found["job"]["allreduce_seconds"] == approx(LINK * fsdp_by_counting(n, k, share, weights), 1e-3)
    assert found["pools"]["colocated"]["allreduce_seconds"] == approx(
        LINK * fsdp_by_counting(n, 0, 1 / n, weights)
    )


def test_what_each_kind_of_sharding_needs():
    ddp, hybrid, fsdp = (
        plan(f"{TEN_GBIT} --workers 8 --parallelism {kind}") for kind in ("ddp", "HSDP", "fsdp")
    )
    assert (hybrid["pools"], hybrid["job"]["backend"]) == (ddp["pools"], "nccl")
    assert fsdp["use_pool"] and "needs the PyTorch backend" in fsdp["notes"][0]
    few = plan(f"{TEN_GBIT} --workers 3 --parallelism fsdp")
    assert not few["use_pool"] and "Keep the program on NCCL" in few["notes"][0]


def test_cores_bound_the_rate():
    flags = "--workers 8 --worker-gbps 100 --bytes 1000000000 --latency 0"
    job = plan(f"{flags} --reducer-gbps 32")["job"]
    assert (job["worker_cores"], job["reducer_cores"]) == (11, 4)  # as docs/performance.md extrapolates
    slow = plan(f"{flags} --reducer-cpus 2 --reducers 8")
    assert (slow["allreduce_seconds"], slow["bottleneck"]) == (approx(8 / 20.8), "reducer cores")
    assert slow["reducers_for_full_links"] == math.ceil(8 * 99 / 20.8)
    for wire in ("exact", "int8"):
        slow = plan(f"{flags} --worker-cpus 4 --wire {wire}")
        assert (slow["allreduce_seconds"], slow["bottleneck"]) == (approx(8 / 36.8), "worker cores")
    assert slow["pools"]["colocated"]["allreduce_seconds"] == approx(8 / 10.4)  # on a quarter of four cores


def test_spot_prices():
    def prices(flags):
        found = plan(f"--workers 8 --bytes 1G {flags}")
        return found["worker_price"], found["reducer_price"]

    assert prices(f"{A100} --spot") == approx((15.42, 0.2), 1e-3)
    assert prices(f"{A100} --spot-reducers") == approx((29.39, 0.2), 1e-3)
    assert prices("--worker-type a3-highgpu-1g") == approx((6.326, 0.2), 1e-3)
    assert prices("--worker-type g5.48xlarge --spot --worker-price 7") == (7, None)
    text = run("plan --workers 8 --bytes 1G --worker-type g5.48xlarge --spot").stdout
    assert "No spot price is known for g5.48xlarge" in text and "Reducers: c6in" in text


def test_prices_show_their_currency(tmp_path):
    flags = f"{TEN_GBIT} --workers 8 --worker-price 30 --reducer-price"
    text = run(f"plan {flags} 1€ --html", tmp_path / "a.html").stdout
    assert all(words in text for words in ("30 EUR an hour", "1 EUR an hour", "EUR/hour", "EUR/1000 steps"))
    assert "EUR for 1000 steps" in HtmlReport(tmp_path / "a.html", charts=4).text
    assert [plan(f"{flags} {price}")["currency"] for price in ("£1", "1")] == ["GBP", None]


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


def test_the_charts_mark_the_advice(tmp_path):
    for flags, mark in (
        (f"--workers 8 {A100} --bytes 1G", "25"),
        ("--workers 2 --worker-gbps 1 --bytes 1", "no pool"),
    ):
        run(f"plan {flags} --latency 0 --html", tmp_path / "a.html")
        text = HtmlReport(tmp_path / "a.html", charts=4).text
        assert f"recommended: {mark}" in text and "a worker's link" in text


def test_no_plan_passes_the_limits_on_ranks_and_own_reducers():
    job = "--worker-type a2-highgpu-8g --params 340M --backend allsum"
    assert "4800 ranks" in run(f"plan --workers 600 {job}", status=2).stderr
    # Only 256 of the workers sum, so each of those takes more than a ring's share.
    pools = plan(f"--workers 400 {job} --latency 1ns")["pools"]
    wanted = (1 + 398 / 256) / (2 * 399 / 400)
    assert pools["colocated"]["allreduce_seconds"] == pytest.approx(
        wanted * pools["ring"]["allreduce_seconds"], 0.01
    )


def test_two_workers_get_a_pool_where_their_own_cores_hold_a_narrow_wire_back():
    assert plan("--workers 2 --worker-type a2-highgpu-8g --params 340M --wire int8")["use_pool"]
