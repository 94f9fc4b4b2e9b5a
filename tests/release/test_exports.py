"""The libraries export their released functions, under their released names, and nothing else."""

import re
from pathlib import Path

import pytest

from support.paths import build

RELEASED = re.findall(r"^TAKES\((\w+)", Path(__file__).with_name("released_api.c").read_text(), re.M)
ALLOWED_DEPENDENCY = re.compile(r"lib(allsum|c|m|dl|rt|pthread|gcc_s|stdc\+\+|ssl|crypto)\.so|ld-linux")


@pytest.mark.parametrize(("name", "is_cuda"), [("liballsum.so", False), ("liballsum-cuda.so", True)])
def test_symbols_soname_and_dependencies(processes, name, is_cuda):
    library = build.library(name)
    if is_cuda and not library.exists():
        pytest.skip("built without CUDA")
    exported = processes.run(["nm", "--dynamic", "--defined-only", "--just-symbols", library]).out().split()
    assert sorted(exported) == sorted(each for each in RELEASED if each.startswith("allsum_cuda_") == is_cuda)
    dynamic = processes.run(["readelf", "--dynamic", library]).out()
    assert f"soname: [{name}.0]" in dynamic
    needed = re.findall(r"Shared library: \[(.*)]", dynamic)
    assert not [each for each in needed if not ALLOWED_DEPENDENCY.match(each)]
