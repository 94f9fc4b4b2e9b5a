"""allsum bench as a load generator: replays, set times, several jobs, and what it reports."""

import json
import os
import pty
import re
import subprocess
import time

from command import ALLSUM, MARKUP, HtmlReport, bench, plan, refused, run, saved
from pytest import approx


def test_a_replay_sends_every_bucket_and_waits_out_the_gaps():
    report = bench("--workers 3 -n 3 --compute-time 90ms --buckets 100K,4,200K")
    row = report["results"][0]
    assert report["wrong"] == 0
    assert [round(bucket["gap_seconds"] * 1000) for bucket in report["replay"]["buckets"]] == [50, 0, 40]
    assert row["step"]["p50_seconds"] >= 0.09
    assert row["step"]["wire_bytes"] == 300 * 1024 + 4
    assert sum(reducer["bytes_sent"] for reducer in report["reducers"]) == 2 * 3 * 3 * row["size"]
    assert sum(reducer["share"] for reducer in report["reducers"]) == approx(1)


def test_a_preset_has_pytorchs_buckets():
    report = bench("--workers 1 --reducers 1 -n 1 -w 0 -c 0 -d int8 --model resnet-50 --bucket-size 6.25M")
    # A quarter of the 25 MiB that fp32 would fill. The first closes at 1 MiB, with the classifier.
    sizes = [bucket["size"] for bucket in report["replay"]["buckets"]]
    assert (len(sizes), sizes[0], sum(sizes)) == (5, 2048 * 1000 + 1000, 25_557_032)
    # 4.09 G multiply-adds an image, 128 images, a backward pass of twice that, and 100 TFLOP/s.
    assert report["replay"]["compute_seconds"] == approx(4.09e9 * 2 * 128 * 3 / 100e12, 0.01)


def test_several_jobs_for_a_set_time():
    start = time.monotonic()
    report = bench("--workers 2 --jobs 3 --duration 0.6 -n 100000000 --sizes 64K")
    assert time.monotonic() - start > 0.6
    assert (report["workers"], report["jobs"], report["wrong"]) == (2, 3, 0)
    figures = report["results"][0]["in_place"]
    assert len(figures["jobs"]) == 3
    calls = sum(job["iterations"] for job in figures["jobs"])
    sent = sum(reducer["bytes_sent"] for reducer in figures["reducers"])
    assert sent == approx(calls * 2 * 65536, 0.01)  # the ranks also agree on when to stop
    for job in figures["jobs"]:
        assert 0 < job["p50_seconds"] <= job["p99_seconds"] <= figures["p99_seconds"]


def test_a_launchers_ranks_are_split_into_jobs():
    text = run("run -n 4 --", ALLSUM, "bench", "--jobs", "2", "--sizes", "4K", "-n", "2").stdout
    for words in ("workers: 2", "- job 1", "p99", "generator is the bottleneck", ": 0 OK"):
        assert words in text
    refused("--jobs", "bench --jobs 4096 --workers 2")


def test_a_plan_gives_back_the_run_that_calibrated_it(tmp_path):
    run("bench --workers 3 --reducers 2 --sizes 1K,2M -n 3 -J", tmp_path / "bench.json")
    report = json.loads((tmp_path / "bench.json").read_text())
    # On a busy machine the small call may take the longer, which no link can explain.
    for row, seconds in zip(report["results"], (0.001, 0.05), strict=True):
        row["in_place"]["p50_seconds"] = seconds
    as_powershell_saves_it = saved(tmp_path, json.dumps(report).encode("utf-16"))
    found = plan("--bytes 2M --reducers 2 --worker-gbps 10000 --calibrate", as_powershell_saves_it)
    assert found["allreduce_seconds"] == approx(0.05)
    assert "no network" in " ".join(found["notes"])


def test_the_page(tmp_path):
    path = tmp_path / "a.html"
    run("bench --sizes 0,1K,64K --collective all -n 2 --link-gbps 10 --html", path)
    assert "part of the link" in HtmlReport(path, charts=2).text
    run("bench -n 1 --html", path, "--buckets", saved(tmp_path, "4K\n", MARKUP))
    assert MARKUP in HtmlReport(path, charts=2).text
    refused("/nonexistent/a.html", "bench -b 1K --html /nonexistent/a.html", status=1)


def shown_on_terminal(piped):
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


def test_progress_shows_on_a_terminal_only():
    assert re.search(rb"^\r1 KiB: .*\r\x1b\[Kend$", shown_on_terminal(piped=False))
    assert shown_on_terminal(piped=True) == b"end"
    assert run("bench --sizes 1K -n 1").stderr == ""
