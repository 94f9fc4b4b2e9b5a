"""scripts/gpu-check must not report success when a check failed or nothing was checked."""

import os
import re

from support.paths import REPOSITORY, build

GPU_CHECK = [REPOSITORY / "scripts/gpu-check", "--build", build.folder]


def test_the_exit_status_follows_the_checks(processes, tmp_path):
    for name, status in (("bad", 3), ("good", 0), ("moot", 77)):
        (tmp_path / f"check-{name}.sh").write_text(f"exit {status}")
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\necho "$LISTED"')
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"ALLSUM_GPU_CHECKS": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}", "LISTED": "GPU 0"}

    summary = processes.run(GPU_CHECK, env, status=1).out()
    assert re.search(r"bad: FAILED.*\ngood: passed.*\nmoot: skipped", summary)
    processes.run([*GPU_CHECK, "good", "moot"], env)
    assert "every check was skipped" in processes.run([*GPU_CHECK, "moot"], env, status=2).err()
    assert "there is no" in processes.run([*GPU_CHECK, "other"], env, status=2).err()
    assert "no NVIDIA GPU" in processes.run([*GPU_CHECK, "good"], env | {"LISTED": ""}, status=2).err()


def test_a_pack_has_a_reducer_and_the_plugin(processes, tmp_path):
    pack = tmp_path / "pack"
    processes.run([*GPU_CHECK, "--pack", pack])
    processes.run([pack / "bin/allsum-server", "--version"], {"LD_LIBRARY_PATH": str(pack / "lib")})
    assert (pack / "lib/libnccl-net-allsum.so").exists()
    assert (pack / "lib/libnccl-split-allsum.so").exists()


def test_only_what_is_missing_is_built(processes, tmp_path):
    for folder in ("build/bin", "build/lib", "tools"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("CMakeCache.txt", "bin/allsum-server", "lib/libnccl-net-allsum.so"):
        (tmp_path / "build" / file).touch(0o755)
    (tmp_path / "check-one.sh").write_text("$CHECKED_BUILD/bin/allsum $CHECKED_BUILD/bin/needs-cuda")
    (tmp_path / "tools/cmake").write_text(
        '#!/bin/sh\n[ "$4" = help ] && printf "%s: phony\\n" allsum-cli allsum-server nccl-split-allsum\n'
        '[ "$1" != --build ] || [ "$4" = help ] || echo "built $4"'
    )
    (tmp_path / "tools/cmake").chmod(0o755)
    env = {"ALLSUM_GPU_CHECKS": str(tmp_path), "PATH": f"{tmp_path}/tools:{os.environ['PATH']}"}
    out = processes.run([GPU_CHECK[0], "--build", tmp_path / "build", "--pack", tmp_path / "pack"], env).out()
    assert re.findall(r"^built (.*)", out, re.M) == ["allsum-cli", "nccl-split-allsum"]
