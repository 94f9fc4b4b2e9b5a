"""The package as a user meets it."""

import ctypes
import dataclasses
import os
import pkgutil
import re
import signal
import sys

import pytest
import torch.distributed as dist
from reference import MLP_BYTES, fit, mlp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import allsum
from allsum import _native
from support.forked import fork_ranks
from support.paths import REPOSITORY
from support.processes import PATIENCE, reserve_port

SCRIPT = """
import os, sys, torch, torch.distributed as dist

assert "allsum" not in sys.modules, "import torch is to load nothing but the name"
assert "allsum" not in dist.Backend.default_device_backend_map.values()
dist.init_process_group("allsum")
rank = dist.get_rank()
tensor = torch.arange(3.0) + rank
dist.all_reduce(tensor)
os.write(1, f"rank {rank} has {tensor.tolist()}\\n".encode())
# It ends with a call in flight, a future on it, and no destroy_process_group.
dist.all_reduce(torch.ones(5_000_000), async_op=True).get_future()
"""


def test_torchrun_under_allsum_run_with_no_import(processes, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = ["torchrun", "--nproc-per-node=2", f"--master-port={reserve_port()}", tmp_path / "train.py"]
    env = {"ALLSUM_SERVERS": "", "ALLSUM_LOG_LEVEL": "info"}
    result = processes.run(["allsum", "run", "--", *torchrun], env)
    lines = re.findall(r"rank \d has .*", result.out())  # some versions of Gloo print there too
    assert sorted(lines) == [f"rank {rank} has [1.0, 3.0, 5.0]" for rank in (0, 1)]
    assert result.err().count("reducers: all_reduce 2 x, 20000012 B") == 2
    assert result.err().count("20000012 B received") == 2


def test_a_broken_install_leaves_torch_alone(processes, tmp_path):
    (tmp_path / "allsum.py").write_text("raise ImportError('allsum is broken')")
    script = """
import torch.distributed as dist
try:
    dist.init_process_group("allsum", store=dist.HashStore(), rank=0, world_size=1)
except ImportError as error:
    print(error)
"""
    env = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    assert processes.run([sys.executable, "-c", script], env).out() == "allsum is broken\n"


def test_the_commands_need_no_torch_and_pass_on_default_signals(processes, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    env = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    assert "--listen" in processes.run(["allsum-server", "--help"], env).out()
    status = processes.run(["allsum", "run", "--", "cat", "/proc/self/status"], env).out()
    assert not int(re.search(r"SigIgn:\s*(\w+)", status)[1], 16) & 1 << (signal.SIGPIPE - 1)


def public(names):
    return sorted(name for name in names if not name.startswith("_"))


@pytest.mark.ranks(1)
def test_the_public_names_are_the_released_ones():
    released = ["Call", "Change", "Communicator", "Counters", "Error", "PeerLost", "Traffic"]
    released += ["counters", "prefix", "register"]
    assert allsum.__all__ == public(vars(allsum).keys() - {"hooks", "torchft"}) == released
    assert public(module.name for module in pkgutil.iter_modules(allsum.__path__)) == ["hooks", "torchft"]
    fields = "reducers local fallback bytes_sent bytes_received zero_bytes_skipped failovers"
    assert [field.name for field in dataclasses.fields(allsum.Counters)] == fields.split()
    assert not public(vars(allsum.Counters))
    assert allsum.Traffic._fields == ("calls", "bytes")
    with pytest.raises(TypeError, match="not a process group of the allsum backend"):
        allsum.counters(dist.new_group(backend="gloo"))


def test_the_snippets_of_the_guide():
    guide, port = (REPOSITORY / "docs/pytorch.md").read_text(), reserve_port()
    start, add_hook, read_counters = re.findall(r"```python\n(.*?)```", guide, re.S)[:3]

    def follow(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        names = {"dist": dist, "default_hooks": default_hooks}
        exec(start, names)
        names["model"] = DistributedDataParallel(mlp())
        exec(add_hook, names)
        fit(names["model"], rank)
        exec(read_counters, names)
        dist.barrier()
        dist.destroy_process_group()
        return names["counters"].reducers["all_reduce"]

    assert fork_ranks(follow, 2) == [(3, 3 * MLP_BYTES)] * 2


def test_the_ctypes_structures_match_the_headers(processes, tmp_path):
    structures = {
        "allsum_options": _native.Options,
        "allsum_cuda_options": _native.CudaOptions,
        "allsum_change": _native.ChangeFields,
        "allsum_failure": _native.Failure,
        "allsum_counters": _native.WireCounters,
    }
    lines = ["#include <allsum/cuda.h>"]
    for name, structure in structures.items():
        for field, kind in structure._fields_:
            lines.append(
                f'_Static_assert(offsetof({name}, {field}) == {getattr(structure, field).offset}, "");'
            )
            lines.append(f'_Static_assert(sizeof((({name}*)0)->{field}) == {ctypes.sizeof(kind)}, "");')
    (tmp_path / "check.c").write_text("\n".join(lines))
    processes.run(["cc", "-fsyntax-only", "-I", REPOSITORY / "client/include", tmp_path / "check.c"])


def test_the_gpu_check_passes_on_cpu_tensors(processes):
    check = REPOSITORY / "tests/gpu/check-torch.sh"
    env = {"TORCH_DEVICE": "cpu", "CHECKED_BUILD": str(_native.prefix()), "RANK_SECONDS": str(3 * PATIENCE)}
    assert "ok: fsdp2" in processes.run(["bash", check], env).out()
