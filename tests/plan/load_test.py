"""allsum bench as a load generator: replays, set times, several jobs, and what it reports."""

import os
import pty
import subprocess
import time
import unittest

from command import ALLSUM, MARKUP, CommandTest


class Load(CommandTest):
    def test_a_replay_sends_every_bucket_and_waits_out_the_gaps(self):
        report = self.bench("--workers 3 -n 3 --compute-time 90ms --buckets 100K,4,200K")
        row = report["results"][0]
        self.assertEqual(report["wrong"], 0)
        self.assertEqual(
            [round(bucket["gap_seconds"] * 1000) for bucket in report["replay"]["buckets"]], [50, 0, 40]
        )
        self.assertGreaterEqual(row["step"]["p50_seconds"], 0.09)
        self.assertEqual(row["step"]["wire_bytes"], 300 * 1024 + 4)
        self.assertEqual(
            sum(reducer["bytes_sent"] for reducer in report["reducers"]), 2 * 3 * 3 * row["size"]
        )
        self.near(sum(reducer["share"] for reducer in report["reducers"]), 1)

    def test_a_preset_has_pytorchs_buckets(self):
        report = self.bench(
            "--workers 1 --reducers 1 -n 1 -w 0 -c 0 -d int8 --model resnet-50 --bucket-size 6.25M"
        )
        # A quarter of the 25 MiB that fp32 would fill. The first closes at 1 MiB, with the classifier.
        sizes = [bucket["size"] for bucket in report["replay"]["buckets"]]
        self.assertEqual((len(sizes), sizes[0], sum(sizes)), (5, 2048 * 1000 + 1000, 25_557_032))
        # 4.09 G multiply-adds an image, 128 images, a backward pass of twice that, and 100 TFLOP/s.
        self.near(report["replay"]["compute_seconds"], 4.09e9 * 2 * 128 * 3 / 100e12, 0.01)

    def test_several_jobs_for_a_set_time(self):
        start = time.monotonic()
        report = self.bench("--workers 2 --jobs 3 --duration 0.6 -n 100000000 --sizes 64K")
        self.assertGreater(time.monotonic() - start, 0.6)
        self.assertEqual((report["workers"], report["jobs"], report["wrong"]), (2, 3, 0))
        figures = report["results"][0]["in_place"]
        self.assertEqual(len(figures["jobs"]), 3)
        calls = sum(job["iterations"] for job in figures["jobs"])
        sent = sum(reducer["bytes_sent"] for reducer in figures["reducers"])
        self.near(sent, calls * 2 * 65536, 0.01)  # the ranks also agree on when to stop
        for job in figures["jobs"]:
            self.assertTrue(0 < job["p50_seconds"] <= job["p99_seconds"] <= figures["p99_seconds"], job)

    def test_a_launchers_ranks_are_split_into_jobs(self):
        text = self.output("run -n 4 --", ALLSUM, "bench", "--jobs", "2", "--sizes", "4K", "-n", "2")
        for words in ("workers: 2", "- job 1", "p99", "generator is the bottleneck", ": 0 OK"):
            self.assertIn(words, text)
        self.refused("--jobs", "bench --jobs 4096 --workers 2")

    def test_a_plan_gives_back_the_run_that_calibrated_it(self):
        path = self.folder / "bench.json"
        report = self.bench("--workers 3 --reducers 2 --sizes 1K,2M -n 3 -J", path)
        plan = self.plan("--bytes 2M --reducers 2 --worker-gbps 10000 --calibrate", path)
        small, large = (row["in_place"]["p50_seconds"] for row in report["results"])
        self.near(plan["allreduce_seconds"], max(large, small + large / 2))
        self.assertIn("no network", " ".join(plan["notes"]))

    def test_the_page(self):
        path = self.folder / "a.html"
        self.output("bench --sizes 0,1K,64K --collective all -n 2 --link-gbps 10 --html", path)
        self.assertIn("part of the link", self.page(path, charts=2).text)
        self.output("bench -n 1 --html", path, "--buckets", self.file("4K\n", MARKUP))
        self.assertIn(MARKUP, self.page(path, charts=2).text)
        self.refused("/nonexistent/a.html", "bench -b 1K --html /nonexistent/a.html", status=1)

    def shown_on_terminal(self, piped):
        ours, theirs = pty.openpty()
        command = [ALLSUM, "bench", "--workers", "1", "--sizes", "1K", "-n", "1"]
        out = subprocess.PIPE if piped else subprocess.DEVNULL
        subprocess.run(
            command, stdout=out, stderr=theirs, env={**os.environ, "TERM": "xterm"}, timeout=120, check=True
        )
        os.write(theirs, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(ours, 4096)
        os.close(ours)
        os.close(theirs)
        return shown

    def test_progress_shows_on_a_terminal_only(self):
        self.assertRegex(self.shown_on_terminal(piped=False), rb"^\r1 KiB: .*\r\x1b\[Kend$")
        self.assertEqual(self.shown_on_terminal(piped=True), b"end")
        self.assertEqual(self.attempt("bench --sizes 1K -n 1").stderr, "")


if __name__ == "__main__":
    unittest.main()
