"""The logic of scripts/gpu-check, with a pretend GPU and nccl-driver standing in for an NCCL program.

usage: gpu_check_test.py BUILD
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

GPU_CHECK = Path(__file__).resolve().parents[2] / "scripts" / "gpu-check"
BUILD = Path(sys.argv[1]).resolve()
# Like NCCL, it takes the reducers if the plugin offers them, and the ring if not.
STAND_IN = f"""
DRIVER_FOLDER=$(dirname "$RENDEZVOUS") \\
  {shlex.quote(str(BUILD / "bin" / "nccl-driver"))} either-way && echo 'all-reduced 400000 bytes'
"""


class GpuCheck(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.script("path/nvidia-smi", "echo 'GPU 0: pretend'")
        self.script("path/python3", "exit 1")  # a machine without PyTorch

    def script(self, name: str, body: str) -> None:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def expect(self, status: int, text: str, *arguments: str | Path, **env: str) -> str:
        result = subprocess.run(
            [GPU_CHECK, "--build", BUILD, *arguments],
            env={**os.environ, "PATH": f"{self.folder}/path:{os.environ['PATH']}", **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
            check=False,
        )
        self.assertEqual(result.returncode, status, result.stdout)
        self.assertIn(text, result.stdout)
        return result.stdout

    def test_without_a_gpu_it_fails(self) -> None:
        self.script("path/nvidia-smi", "exit 9")
        self.expect(2, "no NVIDIA GPU")

    def test_the_summary_has_every_verdict(self) -> None:
        for name, status in (("bad", 3), ("good", 0), ("moot", 77)):
            self.script(f"checks/check-{name}.sh", f"exit {status}")
        env = {"ALLSUM_GPU_CHECKS": str(self.folder / "checks")}
        self.assertRegex(self.expect(1, "== summary", **env), r"bad: FAILED.*\ngood: passed.*\nmoot: skipped")
        self.expect(0, "good: passed", "good", "moot", **env)
        self.expect(2, "every check was skipped", "moot", **env)
        self.expect(2, "there is no", "other", **env)

    def test_the_nccl_check_runs_from_a_pack_and_can_fail(self) -> None:
        self.expect(0, "Packed", "--pack", self.folder / "pack")
        arguments = ("--build", self.folder / "pack", "nccl")
        self.script("pack/bin/nccl-allreduce", STAND_IN)
        self.assertEqual(self.expect(0, "nccl: passed", *arguments).count("ok: "), 4)
        self.script("pack/bin/nccl-allreduce", "unset ALLSUM_SERVERS" + STAND_IN)
        self.expect(1, "but the reducers received 0", *arguments)
        self.script("pack/bin/nccl-allreduce", 'echo "a wrong sum"; exit "$RANK"')
        self.expect(1, "a wrong sum", *arguments)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
