"""Torch's own distributed tests, on our backend. `--backend gloo` shows what torch's own does in a case."""

import re
from pathlib import Path

import pytest
from case_runner import run_case
from wheel_suite import GATED, NAMES

SKIPS = set(re.findall(r"^\w+", Path(__file__).with_name("skips.txt").read_text(), re.MULTILINE))
ALWAYS_FALL_BACK = {"gather", "scatter", "all_to_all", "send", "recv"}
MOVES_TENSORS = re.compile("^test_(all_reduce|reduce|all_gather|broadcast|ddp|accumulate)(?!.*unsupported)")


def test_only_cases_that_torch_skips_are_listed():
    assert not SKIPS - GATED


@pytest.mark.parametrize("name", sorted(NAMES - SKIPS))
def test_case(name, tmp_path, pytestconfig):
    backend = pytestconfig.option.backend
    counters = run_case(name, backend, tmp_path)
    if backend == "allsum":
        check_routes(name, counters)


def check_routes(name, counters):
    """A case would also pass if Gloo did the reducers' work."""
    if not re.search("sparse_all_reduce|monitored_barrier", name):
        assert {call for rank in counters for call in rank.fallback} <= ALWAYS_FALL_BACK
    if MOVES_TENSORS.search(name):
        assert any(rank.bytes_sent > 0 for rank in counters)
