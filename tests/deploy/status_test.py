"""`allsum status` on a real pool, whose jobs are each in a trouble of their own."""

import json
import signal
import unittest

from support import ALLSUM, Case, free_port

from cluster import wait_until  # isort: skip

STATUS = [ALLSUM, "status", "--interval", "300ms", "--timeout", "60"]


class Status(Case):
    def setUp(self):
        super().setUp()
        self.reducers = [self.start_reducer(ALLSUM_TOKEN="secret") for _ in range(2)]
        servers = ",".join(reducer.address for reducer in self.reducers)
        self.pool = {"ALLSUM_SERVERS": servers, "ALLSUM_TOKEN": "secret"}

    def test_it_finds_each_jobs_trouble(self):
        self.start_troubled_job("slow", 2, "slow", self.pool)
        self.start_troubled_job("nan", 1, "nan\x1b[2J\n", self.pool)
        self.start_troubled_job("stuck", 0, "stuck", self.pool)
        self.start_troubled_job("slow", 0, "zero", self.pool, ranks=[0, 2])
        watch = self.start([*STATUS, "--watch", "--json"], **self.pool)
        found = []

        def all_show():
            for line in watch.out().split("\n")[:-1][-1:]:
                found[:] = json.loads(line)["jobs"]
            if len(found) < 4:
                return False
            nan, slow, stuck, forming = found
            settled = nan["calls"] > 10 and slow["calls"] > 10 and slow["bytes_per_second"] > 0
            return settled and stuck["calls"] >= 6 and stuck["waiting"] and len(forming["absent"]) == 1

        wait_until("every job's trouble to show", all_show, 120)
        nan, slow, stuck, forming = found
        self.assertEqual(nan["first_non_finite"], {"call": 5, "ranks": [1]})
        self.assertEqual((slow["straggler"], slow["first_non_finite"]), (2, None))
        self.assertEqual((stuck["waiting"]["call"], stuck["waiting"]["ranks"]), (7, [0]))
        self.assertEqual((forming["state"], forming["absent"]), ("forming", [1]))

        page = self.ends(0, STATUS, **self.pool).out()
        self.assertIn("straggler: rank 2 (127.0.0.1)", page)
        self.assertIn("first NaN or Inf: call 5, from rank 1 (127.0.0.1)", page)
        self.assertRegex(page, r"call 7, .*1000.*, has waited \d+ s for rank 0 ")
        self.assertIn("not joined: rank 1", page)
        self.assertNotIn("\x1b", page)

    def test_it_finds_a_straggler_whose_waits_are_spread_over_a_large_pool(self):
        reducers = self.reducers + [self.start_reducer(ALLSUM_TOKEN="secret") for _ in range(10)]
        self.pool["ALLSUM_SERVERS"] = ",".join(reducer.address for reducer in reducers)
        self.start_troubled_job("slow", 1, "slow", self.pool)

        def is_found():
            found = json.loads(self.ends(0, [*STATUS, "--json"], **self.pool).out())["jobs"]
            # By then no reducer has waited for more than a twelfth of the time.
            return bool(found) and found[0]["calls"] >= 24 and found[0]["straggler"] == 1

        wait_until("the straggler to show", is_found, 120)

    def test_it_says_who_does_not_answer(self):
        frozen, well = self.reducers
        absent = f"127.0.0.1:{free_port()}"
        frozen.popen.send_signal(signal.SIGSTOP)
        servers = f"{self.pool['ALLSUM_SERVERS']},{absent}"
        status = self.ends(1, [*STATUS, "--timeout", 2, "--servers", servers, "--json"], **self.pool)
        seen = {reducer["address"]: reducer for reducer in json.loads(status.out())["reducers"]}
        self.assertEqual(seen[frozen.address]["error"], "no answer in 2 s")
        self.assertIn("refused", seen[absent]["error"])
        self.assertIn(seen[well.address]["version"], self.ends(0, [ALLSUM, "--version"]).out().split())

    def test_it_needs_the_token(self):
        for token in ("", "wrong"):
            page = self.ends(1, STATUS, **self.pool | {"ALLSUM_TOKEN": token}).out()
            self.assertEqual(
                sum("REFUSED" in line and "token" in line for line in page.splitlines()), 2, page
            )
        self.assertIn("ALLSUM_SERVERS", self.ends(2, STATUS).err())


if __name__ == "__main__":
    unittest.main()
