"""allsum plan's figures and advice, against limits that are worked out here in other ways."""

import csv
import json
import random
import unittest

import yaml
from command import MARKUP, CommandTest

A100 = "--worker-type a2-highgpu-8g --reducer-type n1-highcpu-16"
LINK = 1e9 * 8 / (10e9 * 0.99)  # seconds for 1e9 bytes at 10 Gbit/s, less TCP's headers
TEN_GBIT = "--bytes 1000000000 --worker-gbps 10 --latency 0"


def best_split(workers, colocated, pool_links):
    """The least time over S/B, by a search over the share that each colocated reducer takes."""

    def time(share):
        worker = (1 - share) + (workers - 1) * share
        return max(worker, workers * (1 - colocated * share) / pool_links)

    return min(time(step / 20_000 / colocated) for step in range(20_001))


class Sizing(CommandTest):
    def test_googles_published_sizes(self):
        for workers, reducers in ((5, 16), (8, 25)):
            for cluster in (A100, "--worker-gbps 100 --reducer-gbps 32", "--worker-type a2-megagpu-16g"):
                plan = self.plan(f"--workers {workers} {cluster} --params 340M --dtype bf16")
                self.assertEqual((plan["reducers"], plan["bytes"]), (reducers, 680_000_000))
                self.assertTrue(plan["use_pool"])
        self.assertEqual(plan["reducer_type"], "n1-highcpu-16")

    def test_rounding_adds_no_reducer(self):
        self.assertEqual(
            self.plan("--workers 3 --worker-gbps 0.1 --reducer-gbps 0.1 --bytes 1G")["reducers"], 3
        )

    def test_times_of_every_kind_of_pool(self):
        choose = random.Random(9)
        for _ in range(20):
            n, rate = choose.randint(3, 40), choose.choice([2.5, 4, 10])
            k = choose.randint(2, n - 1)
            pools = self.plan(f"{TEN_GBIT} --workers {n} --reducers {k} --reducer-gbps {rate}")["pools"]
            for kind in ("ring", "colocated"):
                self.near(pools[kind]["allreduce_seconds"], LINK * 2 * (n - 1) / n)
            self.near(pools["dedicated"]["allreduce_seconds"], LINK * n * 10 / (k * rate))
            self.near(pools["dedicated"]["step_seconds_one_lost"], LINK * n * 10 / ((k - 1) * rate))
            self.assertEqual(pools["dedicated"]["bottleneck"], "reducer links")
            self.near(pools["mixed"]["allreduce_seconds"], LINK * best_split(n, n, k * rate / 10), 1e-3)
            self.near(
                pools["mixed"]["step_seconds_one_lost"], LINK * best_split(n, n, (k - 1) * rate / 10), 1e-3
            )

    def test_spare_reducers_add_no_speed_but_cover_a_loss(self):
        plan = self.plan(f"{TEN_GBIT} --workers 4 --reducers 5")
        self.assertIn("or 4 for the same speed", plan["advice"])
        pool = plan["pools"]["dedicated"]
        self.near(pool["allreduce_seconds"], LINK)
        self.near(pool["step_seconds_one_lost"], LINK)
        self.assertEqual(pool["bottleneck"], "worker links")

    def test_unequal_reducers(self):
        plan = self.plan(f"{TEN_GBIT} --workers 4 --reducer-gbps 2x5+20")
        self.assertEqual(plan["reducers"], 3)
        self.near(plan["allreduce_seconds"], LINK * 40 / 30)
        self.near(plan["pools"]["dedicated"]["step_seconds_one_lost"], LINK * 40 / 10)

    def test_small_calls_count_hops(self):
        plan = self.plan("--workers 8 --worker-gbps 100 --bytes 4 --latency 2ms")
        self.near(plan["allreduce_seconds"], 0.004, 1e-3)
        self.near(plan["ring_seconds"], 0.028, 1e-3)
        self.assertEqual(plan["bottleneck"], "latency")

    def test_no_pool_is_larger_than_a_job_can_use(self):
        plan = self.plan("--workers 64 --worker-type a3-highgpu-8g --params 7B")
        self.assertEqual((plan["reducers"], plan["reducers_for_full_links"]), (1024, 1600))


class Advice(CommandTest):
    def against(self, cause, flags):
        plan = self.plan(flags)
        self.assertFalse(plan["use_pool"])
        self.assertIn(cause, plan["advice"])
        self.assertIn("Do not use", self.output("plan " + flags))
        return plan

    def test_two_workers(self):
        self.assertEqual(self.against("two workers", f"--workers 2 {A100} --bytes 1G")["reducers"], 7)

    def test_a_pool_of_half_the_workers(self):
        self.against("with a ring", f"{TEN_GBIT} --workers 8 --reducers 4")

    def test_reducers_that_cost_more_than_they_save(self):
        self.against("costs more", f"--workers 8 {A100} --params 340M --step-time 3s")
        self.against("costs more", f"{TEN_GBIT} --workers 8 --worker-price 1 --reducer-price 0.76")
        self.assertTrue(
            self.plan(f"{TEN_GBIT} --workers 8 --worker-price 1 --reducer-price 0.74")["use_pool"]
        )

    def test_another_size_is_named_if_it_would_pay(self):
        self.against("but one of 8.", f"{TEN_GBIT} --workers 8 --reducers 4")
        flags = f"{TEN_GBIT} --workers 8 --worker-price 1 --reducer-price 0.3 --compute-time 1.1 --overlap 1"
        self.assertEqual(self.against("but one of 6.", flags)["reducers"], 8)
        self.assertTrue(self.plan(flags + " --reducers 6")["use_pool"])

    def test_an_all_reduce_that_is_hidden_already(self):
        self.against("Compute", f"{TEN_GBIT} --workers 8 --compute-time 3 --overlap 60%")

    def test_costs(self):
        plan = self.plan(
            f"{TEN_GBIT} --workers 8 --worker-price 30 --reducer-price 1.5 --compute-time 1 --overlap .5"
        )
        pool = plan["pools"]["dedicated"]
        self.near(pool["step_seconds"], 0.5 + LINK)
        self.near(pool["cost_per_hour"], 252)
        self.near(pool["cost_per_step"], 252 * (0.5 + LINK) / 3600)
        self.near(pool["break_even_speedup"], 1.05)

    def test_todays_step_time_is_the_rings(self):
        for overlap in (0, 0.3, 0.9, 1):
            plan = self.plan(f"{TEN_GBIT} --workers 8 --step-time 2s --overlap {overlap}")
            self.near(plan["pools"]["ring"]["step_seconds"], 2)

    def test_costs_are_equal_at_break_even(self):
        for overlap, price in ((0, 1), (0.3, 6), (0.7, 1), (1, 2)):
            flags = f"{TEN_GBIT} --workers 8 --worker-price 10 --reducer-price {price} --overlap {overlap}"
            compute = self.plan(f"{flags} --compute-time 1")["pools"]["dedicated"][
                "break_even_compute_seconds"
            ]
            pools = self.plan(f"{flags} --compute-time {compute:.9f}")["pools"]
            self.near(pools["dedicated"]["cost_per_step"], pools["ring"]["cost_per_step"])

    def test_the_cheapest_pool_only_hides_the_all_reduce(self):
        flags = f"{TEN_GBIT} --workers 8 --worker-price 30 --reducer-price 1 --compute-time 1.1 --overlap 1"
        self.assertEqual(self.plan(flags + " --goal cheapest")["reducers"], 6)  # 8/6 of 0.81 s is 1.08 s

    def test_questions_that_have_no_answer(self):
        self.refused("--workers", "plan")
        self.refused("needs no pool", f"plan --workers 1 {A100} --bytes 1G")
        self.refused("--worker-gbps", "plan --workers 4 --bytes 1G")
        self.refused("--params", f"plan --workers 4 {A100}")
        self.refused("not both", f"plan --workers 4 {TEN_GBIT} --params 1M")
        self.refused("not both", f"plan --workers 4 {A100} --params 1M --model gpt-2")
        self.refused("alone takes 1.21 s", f"plan --workers 4 {TEN_GBIT} --step-time 1s")
        self.refused("--overlap", f"plan --workers 4 {TEN_GBIT} --overlap 0.5")
        self.refused("lists 2 reducers", f"plan --workers 4 {TEN_GBIT} --reducer-gbps 1+2 --reducers 3")
        self.refused(
            "/nonexistent/a.html", f"plan --workers 4 {TEN_GBIT} --html /nonexistent/a.html", status=1
        )


class Calibration(CommandTest):
    def measured(self, machines, alone=()):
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
        return self.file(json.dumps(report), "bench.json")

    def test_only_the_side_that_was_the_limit_changes(self):
        plan = self.plan("--bytes 1G --worker-gbps 10 --reducer-gbps 10 --calibrate", self.measured(4))
        self.near(plan["reducer_gbps"], 8 / 0.99)
        self.near(plan["latency_seconds"], 100e-6)
        self.assertEqual((plan["worker_gbps"], plan["reducers"]), (10, 5))
        plan = self.plan("--bytes 1G --worker-gbps 5 --reducer-gbps 100 --calibrate", self.measured(4))
        self.near(plan["worker_gbps"], 4 / 0.99)
        self.assertEqual(plan["reducer_gbps"], 100)
        self.assertIn(
            "If the pool held", " ".join(self.plan("--bytes 1G --calibrate", self.measured(4))["notes"])
        )

    def test_a_generator_says_nothing_about_workers(self):
        plan = self.plan(f"--workers 8 {A100} --bytes 1G --calibrate", self.measured(1, alone=(14, 16)))
        self.near(plan["reducer_gbps"], 15 / 0.99)
        self.assertEqual((plan["worker_gbps"], plan["reducers"]), (100, 53))
        self.assertIn("generator was the bottleneck", " ".join(plan["notes"]))
        text = self.output(
            f"plan --workers 8 {A100} --bytes 1G --calibrate", self.measured(1, alone=(14, 16))
        )
        self.assertLess(text.index("generator was the bottleneck"), text.index("53 reducers"))

    def test_other_files(self):
        self.refused("line 2", "plan --bytes 1G --calibrate", self.file('{"workers": 4,\n oops'))
        self.refused('"workers"', "plan --bytes 1G --calibrate", self.file("[]"))


class JobFiles(CommandTest):
    V100 = "--workers 5 --worker-type n1-standard-16+2xv100 --reducer-type n1-highcpu-8 --bytes 1G"

    def vertex(self, flags, *rest):
        return yaml.safe_load(self.output("plan --emit vertex " + flags, *rest))["workerPoolSpecs"]

    def kubernetes(self, flags, *rest):
        documents = yaml.safe_load_all(self.output("plan --emit kubernetes " + flags, *rest))
        specs = {document["kind"]: document["spec"] for document in documents}
        return specs["StatefulSet"], specs["Job"]

    def test_vertex(self):
        pools = self.vertex(self.V100)
        self.assertEqual([pool["replicaCount"] for pool in pools], [1, 4, 10])
        gpus = {
            "machineType": "n1-standard-16",
            "acceleratorType": "NVIDIA_TESLA_V100",
            "acceleratorCount": 2,
        }
        self.assertEqual(
            [pool["machineSpec"] for pool in pools], [gpus, gpus, {"machineType": "n1-highcpu-8"}]
        )
        self.assertIn("--nproc-per-node=2", pools[1]["containerSpec"]["args"])
        self.assertIn("allsum-server", pools[2]["containerSpec"]["imageUri"])

    def test_kubernetes(self):
        pool, job = self.kubernetes(self.V100)
        self.assertEqual((pool["replicas"], job["completions"], job["parallelism"]), (10, 5, 5))
        pods = [spec["template"]["spec"] for spec in (pool, job)]
        self.assertEqual(
            [[*pod["nodeSelector"].values()] for pod in pods], [["n1-highcpu-8"], ["n1-standard-16"]]
        )
        reducer, trainer = (pod["containers"][0] for pod in pods)
        self.assertEqual(reducer["resources"]["requests"], {"cpu": "7", "memory": "4Gi"})
        self.assertEqual(trainer["resources"]["limits"], {"nvidia.com/gpu": 2})
        self.assertLessEqual({"--nnodes=5", "--nproc-per-node=2"}, set(trainer["args"]))
        servers = {variable["name"]: variable.get("value") for variable in trainer["env"]}["ALLSUM_SERVERS"]
        self.assertEqual(servers.split(","), [f"allsum-{i}.allsum" for i in range(10)])

    def test_plain_figures_leave_the_types_open(self):
        self.assertEqual(
            self.vertex(f"--workers 3 {TEN_GBIT}")[2]["machineSpec"]["machineType"], "REDUCER_MACHINE_TYPE"
        )
        self.assertNotIn("nodeSelector", self.kubernetes(f"--workers 3 {TEN_GBIT}")[0]["template"]["spec"])

    def test_advice_against_is_not_lost(self):
        result = self.attempt(f"plan --emit vertex --workers 2 {TEN_GBIT}")
        self.assertIn("Do not use", result.stderr)
        self.assertIn("Do not use", result.stdout)

    def test_a_name_stays_text(self):
        for name in (MARKUP, "no", "12", "a: [b # \\ replicaCount: 3"):
            with (self.folder / "types.csv").open("w", newline="") as file:
                csv.writer(file).writerows([["name", "gbps", "price"], [name, 10, 1]])
            flags = ("--workers 4 --bytes 1G --machines", file.name, "--worker-type", name)
            self.assertEqual([pool["machineSpec"]["machineType"] for pool in self.vertex(*flags)], [name] * 3)
            for spec in self.kubernetes(*flags):
                self.assertEqual([*spec["template"]["spec"]["nodeSelector"].values()], [name])


class Pictures(CommandTest):
    def test_a_name_stays_text(self):
        with (self.folder / "types.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["name", "gbps", "price"], ["gpu", 100, 30], [MARKUP, 32, 0.5]])
        self.output(
            "plan --workers 8 --worker-type gpu --bytes 1G --machines",
            file.name,
            "--html",
            self.folder / "a.html",
        )
        page = self.page(self.folder / "a.html", charts=4)
        for text in (MARKUP, "recommended: 25", "a worker's link"):
            self.assertIn(text, page.text)

    def test_advice_against_is_marked(self):
        self.output("plan --workers 2 --worker-gbps 1 --bytes 1 --latency 0 --html", self.folder / "a.html")
        self.assertIn("recommended: no pool", self.page(self.folder / "a.html", charts=4).text)


if __name__ == "__main__":
    unittest.main()
