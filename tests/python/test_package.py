"""The package as a user meets it, in new processes."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from support import PATIENCE, free_port

from allsum import _native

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
# A rank that left before the other had posted would rightly fail it.
store = dist.distributed_c10d._get_default_store()
store.set(f"posted {dist.get_rank()}", "")
store.wait(["posted 0", "posted 1"])
"""


def command(*words, **env):
    result = subprocess.run(
        words, env={**os.environ, **env}, capture_output=True, text=True, timeout=3 * PATIENCE, check=False
    )
    assert result.returncode == 0, result.stderr
    return result


def test_torchrun_under_allsum_run_with_no_import(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = ["torchrun", "--nproc-per-node=2", f"--master-port={free_port()}", tmp_path / "train.py"]
    result = command("allsum", "run", "--", *torchrun, ALLSUM_SERVERS="", ALLSUM_LOG="info")
    lines = re.findall(r"rank \d has .*", result.stdout)  # some versions of Gloo print there too
    assert sorted(lines) == [f"rank {rank} has [1.0, 3.0, 5.0]" for rank in (0, 1)]
    assert result.stderr.count("reducers: all_reduce 2 x, 20000012 B") == 2


def test_a_broken_install_leaves_torch_alone(tmp_path):
    (tmp_path / "allsum.py").write_text("raise ImportError('allsum is broken')")
    script = """
import torch.distributed as dist
try:
    dist.init_process_group("allsum", store=dist.HashStore(), rank=0, world_size=1)
except ImportError as error:
    print(error)
"""
    result = command(sys.executable, "-c", script, PYTHONPATH=f"{tmp_path}:{os.environ['PYTHONPATH']}")
    assert result.stdout == "allsum is broken\n"


def test_the_commands_need_no_torch_and_pass_on_default_signals(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    path = f"{tmp_path}:{os.environ['PYTHONPATH']}"
    assert "--listen" in command("allsum-server", "--help", PYTHONPATH=path).stdout
    status = command("allsum", "run", "--", "cat", "/proc/self/status", PYTHONPATH=path).stdout
    assert not int(re.search(r"SigIgn:\s*(\w+)", status)[1], 16) & 1 << (signal.SIGPIPE - 1)


def test_the_ctypes_structures_match_the_headers(tmp_path):
    structures = {
        "allsum_options": _native.Options,
        "allsum_cuda_options": _native.CudaOptions,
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
    command("cc", "-fsyntax-only", "-I", Path(__file__).parents[2] / "client/include", tmp_path / "check.c")


def test_the_gpu_check_passes_on_cpu_tensors():
    check = Path(__file__).parents[1] / "gpu/check-torch.sh"
    env = {"TORCH_DEVICE": "cpu", "ALLSUM_BUILD": str(_native.prefix()), "RANK_SECONDS": str(3 * PATIENCE)}
    result = command("bash", check, **env)
    assert "ok: fsdp2" in result.stdout
