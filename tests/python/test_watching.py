"""`allsum status` and the metrics on a job under hybrid sharding, whose global rank 5 is the trouble."""

import itertools
import json
import re
import subprocess
import time
import urllib.request

import pytest
import torch
import torch.distributed as dist
from ranks import wait_for
from test_hosts import on_hosts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from support.paths import build

STATUS = [build.program("allsum"), "status", "--interval", "10ms", "--timeout", "60"]
PLACEMENTS = pytest.mark.parametrize("placement", ["aaaabbbb", "abcdefgh"])


def status(*flags):
    return subprocess.run([*STATUS, *flags], capture_output=True, text=True, check=True).stdout


def sharded_model():
    mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("replicate", "shard"))
    return fully_shard(torch.nn.Linear(256, 256, bias=False), mesh=mesh)


@PLACEMENTS
def test_a_slow_rank_that_sends_nan_is_named_by_its_global_rank(placement, processes, tmp_path):
    reducer = processes.start_reducer(["--metrics", "127.0.0.1:0"])

    def is_found():
        (job,) = json.loads(status("--json"))["jobs"]
        return (
            job["straggler"] == 5
            and (job["first_non_finite"] or {}).get("ranks") == [5]
            and bool(job["gain"])
        )

    def train(rank):
        model = sharded_model()
        for step in itertools.count():
            loss = model(torch.rand(4, 256) + rank).square().sum()
            time.sleep(0.4 * (rank == 5))
            (loss * (torch.nan if rank == 5 and step == 1 else 1)).backward()
            dist.broadcast(is_done := torch.tensor(rank == 0 and step > 1 and is_found()), 0)
            if is_done:
                break
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return rank == 0 and (
            status(),
            status("--json"),
            opener.open(f"http://{reducer.metrics}/metrics").read().decode(),
        )

    launcher = {"TORCHELASTIC_RUN_ID": "llama", "ALLSUM_SERVERS": reducer.address, "ALLSUM_OWN_REDUCER": "0"}
    text, report, metrics = on_hosts(train, placement, tmp_path, **launcher)[0]
    (job,) = json.loads(report)["jobs"]
    assert job["name"] == "torchrun-llama" and job["world_size"] == 8
    groups = [[rank["rank"] for rank in group["ranks"]] for group in job["groups"]]
    assert groups[0] == list(range(8)) and all([rank, rank + 4] in groups for rank in range(4))
    assert set(re.findall(r"rank (\d+)", text)) == {"5"}, text
    assert "  calls reached " in text
    assert set(re.findall(r'name="([^"]*)"', metrics)) == {"torchrun-llama"}
    assert re.findall(r'^allsum_rank_first_non_finite_call.*rank="(\d+)"', metrics, re.M) == ["5"]


@PLACEMENTS
def test_a_stuck_rank_is_named_and_not_those_that_wait_for_it(placement, processes, tmp_path):
    def step(rank):
        model = sharded_model()
        model(torch.rand(4, 256)).sum().backward()
        loss = model(torch.rand(4, 256)).sum()
        while rank == 5 and not (tmp_path / "named").exists():
            (job,) = json.loads(status("--json"))["jobs"]
            if job["waiting"] and job["waiting"]["ranks"] == [5]:
                (tmp_path / "named").touch()
            time.sleep(0.2)
        loss.backward()
        wait_for(tmp_path / "named")

    on_hosts(
        step, placement, tmp_path, ALLSUM_SERVERS=processes.start_reducer().address, ALLSUM_OWN_REDUCER="0"
    )
