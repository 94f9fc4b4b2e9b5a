"""allsum bench: its checks and columns, launchers, replays, set times, several jobs, and what it reports."""

import json
import os
import pty
import re
import shutil
import subprocess
import time

import pytest
from command import ALLSUM, MARKUP, HtmlReport, bench, plan, refused, run, saved
from pytest import approx

from support.processes import FIXED_CHUNKS


def test_every_collective_type_and_operator():
    report = bench("--workers 3 --collective all -d all -o all -r 2 --sizes 5000 -n 1 -w 0 -m 2")
    rows = {(row["collective"], row["type"], row["redop"]) for row in report["results"]}
    assert (report["wrong"], len(rows)) == (0, 3 * 12 * 5 + 2 * 12 + 1)


@pytest.mark.parametrize("wire", ["bf16", "fp16", "int8"])
def test_sums_and_averages_from_64_kib_up_are_checked_on_a_narrow_wire(wire):
    flags = "--workers 3 --collective all -d float,half,bfloat16 -o sum,avg,max -r 1 -n 1 -w 0 -m 2"
    report = bench(f"{flags} --sizes 65535,65536,65580", ALLSUM_WIRE=wire)
    assert (report["wrong"], report["wire"]) == (0, wire)
    for row in report["results"]:
        is_sum = row["redop"] in ("sum", "avg")
        narrowed = is_sum and row["size"] >= 65536 and (row["type"] == "float" or wire == "int8")
        assert row["wire"] == (wire if narrowed else "exact")


def test_a_replays_small_buckets_stay_exact_and_the_rates_count_bytes_as_sent():
    flags = "--wire int8 --workers 2 --jobs 2 -n 3 --buckets 100,65540,65532,300000"
    report = bench(flags, ALLSUM_WIRE="bf16", **FIXED_CHUNKS)
    (row,) = report["results"]
    assert (report["wrong"], report["wire"], row["wire"]) == (0, "int8", "int8")
    figures, sent = row["in_place"], 100 + 513 * 34 + 65532 + 2344 * 34
    assert figures["wire_bytes"] == sent
    assert figures["pool_gbps"] == approx(
        sum(2 * sent * 8e-9 / job["mean_seconds"] for job in figures["jobs"])
    )


def test_one_worker_is_expected_to_round_nothing():
    assert bench("--wire int8 --workers 1 --sizes 64K -n 1")["wrong"] == 0


def test_the_table_and_the_page_name_the_wire(tmp_path):
    flags = "bench --wire int8 --workers 2 --sizes 1K,64K -n 1 --link-gbps 10 --html"
    table = run(flags, tmp_path / "a.html").stdout
    page = HtmlReport(tmp_path / "a.html", charts=2).text
    for text in (table, page):
        assert "Wire: int8" in text and text.count("sent as int8") == 1
    assert "part of the link, float as int8" in page


@pytest.mark.parametrize(("workers", "gpus"), [(4, 2), (2, 2)])
def test_gpu_nodes_combine_before_the_wire_rounds(workers, gpus):
    fake = ALLSUM.parents[1] / "fake_cuda" / "lib"
    if not (fake / "libcuda.so.1").exists():
        pytest.skip("this build has no fake CUDA")
    flags = f"--cuda --workers {workers} --collective all-reduce,reduce-scatter,reduce -o sum,avg -n 1 -w 0"
    for more in ("--wire int8 -d float,half,bfloat16", "--wire fp16"):
        report = bench(
            f"{flags} {more} --in-place --sizes 65580", LD_LIBRARY_PATH=str(fake), FAKE_CUDA_GPUS=str(gpus)
        )
        assert report["wrong"] == 0
        assert {row["wire"] for row in report["results"]} == {report["wire"] if workers > gpus else "exact"}


@pytest.mark.parametrize("kind", ["all-reduce", "reduce-scatter", "all-gather", "broadcast", "reduce"])
def test_a_rank_that_sends_other_values_fails_the_run(kind):
    script = f'exec "$0" bench --sizes 4K -n 1 --seed $RANK --collective {kind}'
    result = run("run -n 2 --reducers 1 -- sh -c", script, ALLSUM, status=1)
    assert "FAILED" in result.stdout and "values were wrong" in result.stderr


def test_nccl_tests_columns():
    text = run("bench -b 8 -e 2M -f 512 -g 1 -t 1 -G 0 -d half -n 12 -z 3 -a 3").stdout
    _, _, last = (line.split() for line in text.splitlines() if not line.startswith("#"))
    assert last[:5] == ["2097152", "1048576", "half", "sum", "-1"]
    for micros, algbw, busbw, wrong in (map(float, last[5:9]), map(float, last[9:])):
        assert (algbw, busbw, wrong) == approx((2097.152 / micros, 1.5 * algbw, 0), abs=0.002)
    assert "# Out of bounds values : 0 OK" in text and "# Avg bus bandwidth" in text


def test_own_workers_on_a_named_pool(processes):
    servers = processes.start_pool(2, {"ALLSUM_TOKEN": "the pool's secret"}).env["ALLSUM_SERVERS"]
    # Repeated in place by four ranks, 8-bit sums would soon be zeros, which are not sent.
    flags = "--sizes 1M -d uint8 -n 6 --in-place --servers"
    report = bench(flags, servers, ALLSUM_TOKEN="the pool's secret", **FIXED_CHUNKS)
    row, reducers = report["results"][0], report["reducers"]
    assert row["out_of_place"] is None and row["in_place"]["p50_seconds"] > 0
    assert sorted(each["address"] for each in reducers if each["bytes_received"]) == sorted(
        servers.split(",")
    )
    assert sum(each["bytes_sent"] for each in reducers) == 4 * 6 << 20


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="Open MPI is not installed")
def test_one_worker_for_each_rank_of_mpirun(processes):
    mpirun = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3"
    command = [*mpirun.split(), ALLSUM, "bench", "--json", "--sizes", "64K", "-n", 2]
    report = json.loads(processes.run(command, processes.start_pool(1).env).out())
    assert (report["workers"], report["wrong"]) == (3, 0)


def test_own_workers_from_a_shell_that_is_a_launchers_only_rank():
    report = bench("--workers 3 --sizes 1K -n 1 -d bf16", SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="1")
    assert (report["workers"], report["results"][0]["type"]) == (3, "bfloat16")


def test_a_mistake_is_named_in_one_line():
    refused("--frobnicate", "bench --frobnicate")
    refused("-b/--minbytes", "bench -b lots")
    refused("-e", "bench -b 2M -e 1M")
    refused("-i/--stepbytes", "bench -i 0")
    refused("rows", "bench -b 1 -e 1G -i 1")
    refused("-d/--datatype", "bench -d float,quad")
    refused("-r/--root", "bench --workers 2 -r 2")
    refused("-g/--ngpus", "bench -g 8")
    refused("--jobs", "bench --jobs 4096 --workers 2")
    refused("this machine has", "bench -b 1T --workers 64")
    refused("--servers", "bench --servers 127.0.0.1:99999")
    refused("/nonexistent/out.json", "bench -b 1K -J /nonexistent/out.json", status=1)
    refused("/nonexistent/a.html", "bench -b 1K --html /nonexistent/a.html", status=1)
    refused("ALLSUM_CHUNK", "bench -b 1K", ALLSUM_CHUNK="lots")  # which only the ranks read
    refused("ALLSUM_WIRE", "bench", ALLSUM_WIRE="fp4")
    refused("--wire", "bench --wire fp4")
    refused("RANK", "bench", RANK="2", WORLD_SIZE="2")
    refused("ALLSUM_SERVERS", "bench", RANK="1", WORLD_SIZE="2")


def test_a_replay_sends_every_bucket_and_waits_out_the_gaps():
    report = bench("--workers 3 -n 3 --compute-time 90ms --buckets 100K,4,200K", **FIXED_CHUNKS)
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
    report = bench("--workers 2 --jobs 3 --duration 0.6 -n 100000000 --sizes 64K", **FIXED_CHUNKS)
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


@pytest.mark.parametrize(("wire", "share"), [("exact", 1), ("int8", 34 / 128)])
def test_a_plan_gives_back_the_run_that_calibrated_it(tmp_path, wire, share):
    run(f"bench --wire {wire} --workers 3 --reducers 2 --sizes 1K,2M -n 3 -J", tmp_path / "bench.json")
    report = json.loads((tmp_path / "bench.json").read_text())
    # On a busy machine the small call may take the longer, which no link can explain.
    for row, seconds in zip(report["results"], (0.001, 0.05), strict=True):
        row["in_place"]["p50_seconds"] = seconds
    as_powershell_saves_it = saved(tmp_path, json.dumps(report).encode("utf-16"))
    flags = f"--bytes 2M --reducers 2 --worker-gbps 10000 --calibrate {as_powershell_saves_it}"
    found = plan(f"{flags} --wire {wire}")
    assert found["allreduce_seconds"] == approx(0.05)
    assert "no network" in " ".join(found["notes"]) and "That run took" not in " ".join(found["notes"])
    found = plan(f"{flags} --wire bf16 --html", tmp_path / "a.html")
    assert found["allreduce_seconds"] == approx(0.001 + 0.049 / share / 2)
    assert f"That run took the {wire} wire" in HtmlReport(tmp_path / "a.html", charts=4).text


def test_the_page(tmp_path):
    path = tmp_path / "a.html"
    run("bench --sizes 0,1K,64K --collective all -n 2 --link-gbps 10 --html", path)
    assert "part of the link" in HtmlReport(path, charts=2).text
    run("bench -n 1 --html", path, "--buckets", saved(tmp_path, "4K\n", MARKUP))
    assert MARKUP in HtmlReport(path, charts=2).text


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
